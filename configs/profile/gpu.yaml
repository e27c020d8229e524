# @package _global_
model: Qwen/Qwen3-4B-Instruct-2507
policy:
  device: cuda
  dtype: bfloat16
  max_action_tokens: 512
  max_tokens: 8192
warmup:
  episodes: 1000
  batch_size: 8
  learning_rate: 2e-4
train:
  steps: 200
  tasks_per_step: 16
  group_size: 8
  micro_batch: 4
  learning_rate: 1e-5
  gradient_checkpointing: true
eval:
  limit: 1000
