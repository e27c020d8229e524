policy:
  max_action_tokens: 384
warmup:
  episodes: 200
train:
  steps: 8
  tasks_per_step: 4
  group_size: 4
  learning_rate: 5e-5
eval:
  limit: 100
  untrained: false
