env:
  reflection: step
  context: compact
  max_steps: 0
  tool_timeout: 30.0
  result_chars: 2000
  k: 10
  candidates: retrieved
  faults:
    rate: 0.0
    seed: 0
    kinds:
    - timeout
    - rate_limit
    - empty
    - irrelevant
    - down
  system_prompt: null
  seed: 0
  tools: 8
  hops:
  - 1
  - 2
  train_tasks: 4000
  name: toolworld
algo:
  name: grpo
  estimator: grpo
  gamma: 0.95
  normalise_batch: false
  loss: episode_mean
  ratio: token
  epsilon: 0.2
  epsilon_high: null
  beta: 0.0
  resample: 0
command: train
given:
- eval.limit
- eval.untrained
- lora.rank
- model
- out
- profile
- train.save_every
- train.steps
- train.tasks_per_step
- train.validation_tasks
- wandb.mode
- warmup.episodes
name: null
model: tiny
profile: cpu
preset: null
seed: 0
out: run
resume: false
run: null
trust: false
task: episodes
task_id: null
data: null
policy:
  name: local
  temperature: 0.0
  max_action_tokens: 64
  max_tokens: 32768
  batch_size: 128
  draft_tokens: 0
  static_cache: false
  dtype: float32
  device: cpu
  trust_remote_code: false
  brief: null
  examples: 2
  trials: 2
endpoint:
  url: null
  model: null
  key_variable: null
  native_calls: false
  limit_field: max_tokens
  timeout: 120.0
  retries: 3
  concurrency: 16
  extra: {}
retriever:
  name: bm25
  model: sentence-transformers/all-MiniLM-L6-v2
  subquestions: false
  dense_weight: 0.75
  index: auto
rewards:
  format:
    weight: 0.1
    function: null
    binary: false
  tool_match:
    weight: 0.15
    function: null
    binary: false
  parameters:
    weight: 0.15
    function: null
    binary: false
  reflection:
    weight: 0.1
    function: null
    binary: false
  answer:
    weight: 1.0
    function: null
    binary: false
lora:
  rank: 8
  alpha: 32.0
  dropout: 0.0
  targets:
  - embed_tokens
  - q_proj
  - k_proj
  - v_proj
  - o_proj
  - gate_proj
  - up_proj
  - down_proj
  depth: 1.0
warmup:
  episodes: 2800
  epochs: 2
  batch_size: 16
  learning_rate: 0.005
  mistakes: 0.15
  noise: 0.6
  cache: true
train:
  steps: 2
  tasks_per_step: 4
  group_size: 8
  updates_per_step: 2
  micro_batch: 64
  learning_rate: 0.0003
  temperature: 1.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  save_every: 2
  validation_tasks: 4
  vllm: null
  vllm_url: http://localhost:8000
  vllm_memory: 0.3
  vllm_tensor_parallel: 1
eval:
  split: null
  limit: 6
  untrained: false
  checkpoint: null
  attempts: 1
  allow_trained: false
wandb:
  project: reflectgym
  mode: disabled
