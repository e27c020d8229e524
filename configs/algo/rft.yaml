name: rft
estimator: successes
loss: token_mean
ratio: none
