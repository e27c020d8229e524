# For a ToolWorld whose tools are retrieved. Names have up to three words there, which take longer to learn.
warmup:
  epochs: 5
  batch_size: 8
  noise: 0.1  # above 0.5 it teaches a greedy policy to stop after one call, and RL can't undo that here
