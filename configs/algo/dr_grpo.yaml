name: dr_grpo
estimator: centred
loss: token_sum
