env:
  result_chars: 1200
eval:
  limit: 20  # of each set
