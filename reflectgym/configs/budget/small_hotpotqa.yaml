env:
  result_chars: 800
policy:
  max_action_tokens: 192
  batch_size: 50
lora:
  depth: 0.6
warmup:
  episodes: 500
  mistakes: 0.05
correction:
  episodes: 256
train:
  steps: 2
  tasks_per_step: 2
  micro_batch: 8
  learning_rate: 2e-6  # at 1e-5 this model stops making a second call, which mostly misses
