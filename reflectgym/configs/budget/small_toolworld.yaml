policy:
  max_action_tokens: 96
  batch_size: 50
warmup:
  episodes: 64
  learning_rate: 2e-3
train:
  steps: 1
  tasks_per_step: 2
  learning_rate: 2e-5
