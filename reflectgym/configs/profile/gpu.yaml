policy:
  device: cuda
  dtype: bfloat16
train:
  micro_batch: 4
  gradient_checkpointing: true
