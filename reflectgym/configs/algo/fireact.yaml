algo:
  name: fireact
env:
  reflection: "off"
policy:
  name: react
  examples: 0
train:
  steps: 0
eval:
  untrained: false
