# @package _global_
model: HuggingFaceTB/SmolLM2-135M-Instruct
policy:
  device: cpu
  dtype: float32
  max_action_tokens: 384
  draft_tokens: 24
warmup:
  episodes: 200
train:
  steps: 8
  tasks_per_step: 4
  group_size: 4
  micro_batch: 4
  learning_rate: 5e-5
eval:
  limit: 100
  untrained: false
