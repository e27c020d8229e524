defaults:
  - profile: cpu
  - budget: null
  - algo: grpo
  - _self_
