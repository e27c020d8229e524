# @package _global_
defaults:
  - cpu_fireact
  - _self_
algo:
  grounded: null
  per_round: 48
  synthesis_steps: 4
