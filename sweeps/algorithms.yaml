# The ten RL algorithms and rejection sampling, at five seeds.
program: train.py
method: grid
metric: {name: eval/success, goal: maximize}
parameters:
  seed: {values: [0, 1, 2, 3, 4]}
  algo: {values: [grpo, dr_grpo, dapo, gspo, cispo, rloo, reinforce_pp, gdpo, gigpo, turn_grpo, rft]}
  env: {value: toolworld}
  model: {value: tiny}
  eval.untrained: {value: false}
command: ["${env}", "${interpreter}", "${program}", "${args_no_hyphens}"]
