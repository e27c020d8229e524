# @package _global_
algo:
  name: sft
train:
  steps: 0
