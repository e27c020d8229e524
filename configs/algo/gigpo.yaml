name: gigpo
estimator: gigpo
loss: token_mean
