"""From our settings to TRL's."""

from typing import Any

from trl import GRPOConfig

from reflectgym.algorithms import GRPO
from reflectgym.inference import ranks
from reflectgym.policies.local import LocalPolicy
from reflectgym.trainers.arguments import trainer_arguments
from reflectgym.trainers.settings import TrainSettings

_LOSS_TYPES = {"episode_mean": "grpo", "token_mean": "dapo", "token_sum": "dr_grpo", "cispo": "cispo"}


def grpo_arguments(
    policy: LocalPolicy, settings: TrainSettings, algo: GRPO, most_steps: int, **more: Any
) -> Any:
    """`most_steps` is an episode's."""
    per_rank = settings.episodes_per_step // settings.updates_per_step // ranks.count()
    # TRL averages micro-batches evenly, so they must be of one size for the gradient not to depend on it.
    micro_batch = max(size for size in range(1, settings.micro_batch + 1) if per_rank % size == 0)
    high = algo.epsilon if algo.epsilon_high is None else algo.epsilon_high
    return trainer_arguments(
        GRPOConfig,
        policy.model,
        max_steps=settings.steps * settings.updates_per_step,
        num_generations=settings.group_size,
        generation_batch_size=settings.episodes_per_step,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=per_rank // micro_batch,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=settings.max_grad_norm,
        temperature=settings.temperature,
        activation_checkpointing=settings.gradient_checkpointing,
        disable_dropout=True,
        loss_type=_LOSS_TYPES[algo.loss],
        max_completion_length=policy.settings.max_action_tokens * most_steps,  # token_sum's divisor
        importance_sampling_level="token",  # the trainer gives each token its episode's ratio, where due
        epsilon=algo.epsilon,
        epsilon_high=1 + high if algo.loss == "cispo" else high,  # for CISPO, TRL takes the cap itself
        beta=0,  # or else TRL makes a reference itself, and of one adapter only
        **(_vllm_arguments(policy, settings, algo) if settings.vllm else {}),
        **more,
    )


def _vllm_arguments(policy: LocalPolicy, settings: TrainSettings, algo: GRPO) -> dict[str, Any]:
    return {
        "use_vllm": True,
        "vllm_mode": settings.vllm,
        "vllm_server_base_url": settings.vllm_url,
        "vllm_gpu_memory_utilization": settings.vllm_memory,
        "vllm_tensor_parallel_size": settings.vllm_tensor_parallel,
        "vllm_max_model_length": policy.max_tokens,
        "vllm_importance_sampling_correction": algo.ratio != "none",
        "trust_remote_code": policy.settings.trust_remote_code,
        # A turn ends just where the local sampler would end it.
        "generation_kwargs": {
            "stop_token_ids": sorted(policy.chat.stop_tokens),
            "ignore_eos": True,
            "max_tokens": policy.settings.max_action_tokens,
        },
    }
