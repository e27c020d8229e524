# Each process reward on and off.
program: train.py
method: grid
metric: {name: eval/success, goal: maximize}
parameters:
  seed: {values: [0, 1, 2]}
  rewards.format.weight: {values: [0.1, 0]}
  rewards.tool_match.weight: {values: [0.15, 0]}
  rewards.parameters.weight: {values: [0.15, 0]}
  rewards.reflection.weight: {values: [0.1, 0]}
  env: {value: toolworld}
  model: {value: tiny}
  eval.untrained: {value: false}
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
