# @package _global_
algo:
  name: retriever
