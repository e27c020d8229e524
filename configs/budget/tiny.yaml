# @package _global_
policy:
  device: cpu
  dtype: float32
  max_action_tokens: 48
  max_tokens: 8192
  batch_size: 128
lora:
  rank: 48
  alpha: 48
warmup:
  episodes: 4000
  epochs: 2
  batch_size: 16
  learning_rate: 3e-3
  noise: 0.5
train:
  steps: 60
  tasks_per_step: 16
  group_size: 8
  micro_batch: 64
  learning_rate: 5e-4
  gradient_checkpointing: false
eval:
  limit: 200
  untrained: true
