"""What the warm start's trainer and RL's have in common."""

from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from reflectgym.policies.linears import training_linears
from reflectgym.progress import warn


def trainer_arguments(kind: Any, model: Any, **arguments: Any) -> Any:
    made = kind(
        use_cpu=model.device.type == "cpu",
        bf16=False,  # no autocast, so that the trainer computes just as the sampler does
        optim="adamw_torch_fused",
        activation_checkpointing_kwargs={"use_reentrant": False},
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        **arguments,
    )
    # With several GPUs in sight, the trainer would split a packed row among them.
    made._n_gpu = min(made.n_gpu, 1)
    return made


def train_quietly(trainer: Any) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_SkipNonFiniteGradients)
    with training_linears(trainer.model):
        trainer.train()


class _SkipNonFiniteGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            warn(f"The gradient of update {state.global_step + 1} is not finite, and was not applied.")
            model.zero_grad(set_to_none=True)
