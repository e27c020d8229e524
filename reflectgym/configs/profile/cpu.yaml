policy:
  device: cpu
  dtype: float32
  draft_tokens: 24
train:
  micro_batch: 4
