name: dapo
loss: token_mean
epsilon_high: 0.28
resample: 2
