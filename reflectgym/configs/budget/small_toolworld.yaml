policy:
  max_action_tokens: 96
  batch_size: 50
warmup:
  episodes: 192  # with 112 or fewer it can't tell when to stop, and RL then teaches it to stop at once
  learning_rate: 2e-3
train:
  steps: 3
  tasks_per_step: 8
  micro_batch: 8
  learning_rate: 1.5e-5
  temperature: 0.8
