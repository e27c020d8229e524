name: cispo
loss: cispo
epsilon_high: 4.0  # a token's weight is at most 5
