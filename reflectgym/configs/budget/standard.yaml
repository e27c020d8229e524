policy:
  max_action_tokens: 512
  max_tokens: 8192
warmup:
  episodes: 1000
  batch_size: 8
  learning_rate: 2e-4
correction:
  episodes: 512
  batch_size: 8
  learning_rate: 1e-4
train:
  steps: 200
  tasks_per_step: 16
  group_size: 8
  learning_rate: 4e-5
eval:
  limit: 1000
