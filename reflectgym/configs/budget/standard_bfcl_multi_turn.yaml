policy:
  max_tokens: 32768  # a gold episode of long_context can take about 29,000
