env:
  result_chars: 700
policy:
  max_action_tokens: 128
  batch_size: 24
lora:
  rank: 8
  alpha: 16
algo:
  questions: 120
  trajectories: 40
  worked_examples: 2
  temperature: 0.3
  epochs: 2
  batch_size: 2
  learning_rate: 1e-3
eval:
  limit: 60
