"""Take two steps of TRL's own `GRPOTrainer` on an environment. The sizes suit a CPU.

python examples/trl_grpo.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import torch
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from reflectgym.envs import make_env
from reflectgym.integrations.trl import RolloutFunc, episode_return, task_dataset

env = make_env("toolworld", tools=5, max_steps=2)
config = GRPOConfig(
    output_dir="runs/trl",
    max_steps=2,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=48,  # of one action
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    report_to="none",
)
GRPOTrainer(
    model=sys.argv[1],
    args=config,
    peft_config=LoraConfig(target_modules="all-linear"),
    train_dataset=task_dataset(env),
    rollout_func=RolloutFunc(env),
    reward_funcs=episode_return,
).train()
