# @package _global_
warmup:
  episodes: 550
  mistakes: 0.05
