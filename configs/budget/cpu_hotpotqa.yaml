# @package _global_
warmup:
  episodes: 420
  mistakes: 0.05
train:
  steps: 5
