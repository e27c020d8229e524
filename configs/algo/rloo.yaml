name: rloo
estimator: leave_one_out
ratio: product
