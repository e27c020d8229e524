defaults:
  - profile: cpu
  - budget: null
  - algo: grpo
  - preset: null
  - _self_
