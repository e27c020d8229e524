lora:
  rank: 8
  alpha: 16
  dropout: 0.05
  targets: [q_proj, v_proj]
