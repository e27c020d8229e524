# A random search. It is scored on validation tasks, so the test split stays unseen.
program: train.py
method: random
run_cap: 20
metric: {name: eval/success, goal: maximize}
parameters:
  train.learning_rate: {distribution: log_uniform_values, min: 0.00003, max: 0.003}
  train.temperature: {values: [0.7, 1.0, 1.3]}
  train.updates_per_step: {values: [2, 4]}
  algo.beta: {values: [0, 0.01]}
  env: {value: toolworld}
  model: {value: tiny}
  eval.split: {value: validation}
  eval.untrained: {value: false}
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
