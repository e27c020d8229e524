lora:
  depth: 0.5
algo:
  questions: 120
  per_round: 48
  attempts: 1
  synthesis_steps: 4
  temperature: 0.7
  trajectories: 80
  epochs: 1
