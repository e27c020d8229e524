# @package _global_
policy:
  max_action_tokens: 96
  batch_size: 50
warmup:
  episodes: 112
  learning_rate: 2e-3
train:
  steps: 2
  tasks_per_step: 8
  group_size: 4
  micro_batch: 4
  learning_rate: 1e-4
eval:
  untrained: true
