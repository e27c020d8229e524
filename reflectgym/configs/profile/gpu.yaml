policy:
  device: cuda
  dtype: bfloat16
  batch_size: 128
train:
  micro_batch: 4
  gradient_checkpointing: true
