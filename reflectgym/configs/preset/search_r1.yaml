env:
  hits: 3
  max_steps: 4
  metric: em
  search_only: true
  result_chars: 3000  # three passages of 100 words, whole
eval:
  limit: null
