name: reinforce_pp
estimator: returns
normalise_batch: true
