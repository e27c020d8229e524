# @package _global_
model: sentence-transformers/all-MiniLM-L6-v2
algo:
  name: retriever
