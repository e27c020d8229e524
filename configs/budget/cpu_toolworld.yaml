# @package _global_
policy:
  max_action_tokens: 72
  batch_size: 50
lora:
  depth: 0.6
warmup:
  episodes: 96
  learning_rate: 2e-3
train:
  steps: 2
  tasks_per_step: 4
  group_size: 4
  micro_batch: 4
  learning_rate: 1e-4
eval:
  untrained: true
