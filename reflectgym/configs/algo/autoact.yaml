algo:
  name: autoact
env:
  reflection: final
policy:
  name: team
train:
  steps: 0
eval:
  untrained: false
