name: gdpo
estimator: gdpo
normalise_batch: true
