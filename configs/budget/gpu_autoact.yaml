# @package _global_
defaults:
  - gpu_fireact
