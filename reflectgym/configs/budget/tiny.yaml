policy:
  device: cpu
  dtype: float32
  max_action_tokens: 64
  max_tokens: 32768
  batch_size: 128
  draft_tokens: 0
lora:
  rank: 32
  alpha: 32
  targets: [embed_tokens, q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
warmup:
  episodes: 4000
  epochs: 2
  batch_size: 16
  learning_rate: 5e-3
  noise: 0.6
train:
  steps: 15
  tasks_per_step: 16
  group_size: 8
  micro_batch: 64
  learning_rate: 3e-4
  gradient_checkpointing: false
eval:
  limit: 200
  untrained: true
