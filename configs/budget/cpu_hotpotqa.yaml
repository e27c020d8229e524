# @package _global_
policy:
  max_action_tokens: 192
warmup:
  episodes: 420
  mistakes: 0.05
train:
  steps: 5
