# @package _global_
policy:
  max_action_tokens: 72
  batch_size: 100
warmup:
  episodes: 80
  learning_rate: 2e-3
train:
  steps: 2
  tasks_per_step: 2
  learning_rate: 2e-5
eval:
  untrained: true
