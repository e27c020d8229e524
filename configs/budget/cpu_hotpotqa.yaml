# @package _global_
policy:
  max_action_tokens: 192
warmup:
  episodes: 800
  mistakes: 0.05
train:
  steps: 5
  learning_rate: 2e-6  # at 1e-5 this model stops making a second call, which mostly misses
