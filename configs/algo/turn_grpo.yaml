name: turn_grpo
estimator: turn_grpo
loss: token_mean
