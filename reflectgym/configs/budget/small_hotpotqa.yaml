env:
  result_chars: 800
policy:
  max_action_tokens: 192
  batch_size: 50
lora:
  depth: 0.6
warmup:
  episodes: 430
  batch_size: 2
  mistakes: 0.08
  misses: 0.4
correction:
  episodes: 96
  learning_rate: 2e-4
train:
  steps: 2
  tasks_per_step: 4
  learning_rate: 1e-5
eval:
  limit: 40
