algo:
  grounded: null
  per_round: 48
  synthesis_steps: 4
