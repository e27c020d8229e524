# @package _global_
defaults:
  - small_fireact
  - _self_
algo:
  grounded: null
  per_round: 48
  synthesis_steps: 4
