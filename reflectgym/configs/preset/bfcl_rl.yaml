model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: bfcl
  categories: [simple_python]
algo:
  name: dr_grpo
policy:
  max_action_tokens: 96
lora:
  depth: 0.5
warmup:
  episodes: 12  # only enough to teach the tags around a call
  batch_size: 2
correction:
  episodes: 0
train:
  steps: 48
  tasks_per_step: 2
  group_size: 8
  updates_per_step: 1
  micro_batch: 8
  learning_rate: 3e-4
  temperature: 0.8
eval:
  limit: null
