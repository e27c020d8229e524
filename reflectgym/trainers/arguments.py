"""Setting up and running a Hugging Face `Trainer`, in the same way for SFT and for RL."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model
from reflectgym.inference.cpu.memory import GrowthLimit
from reflectgym.inference.cpu.patching import training_kernels
from reflectgym.io.cache import stable_number
from reflectgym.progress import warn
from reflectgym.trainers.snapshots import Snapshots


def trainer_arguments(kind: type[TrainingArguments], model: Model, **arguments: Any) -> TrainingArguments:
    """Build `kind` from the given arguments and those that every trainer of ours shares."""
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
    made.mixed_precision = "no"  # this overrides `accelerate config`
    return made


def train_quietly(
    trainer: Trainer,
    snapshots: Snapshots | None = None,
    every: int = 1,
    state: Callable[[], bytes] | None = None,
) -> None:
    """Run a trainer with the CPU kernels, with no output of its own, and skipping non-finite gradients.

    Args:
        trainer: The trainer.
        snapshots: Where progress is saved. Training goes on from the last snapshot there.
        every: How many updates lie between the chances to save.
        state: Returns what else to save with each snapshot.
    """
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_SkipNonFiniteGradients)
    trainer.add_callback(_LimitingGrowth)
    if snapshots:
        trainer.add_callback(_Resuming(trainer, snapshots, every, state))
        if snapshots.last:
            snapshots.last.restore(trained_weights(trainer.model))
            if snapshots.last.is_final:
                return
    with training_kernels(trainer.model):
        trainer.train()


def trained_weights(model: Model) -> dict[str, torch.Tensor]:
    """The model's trainable parameters, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class _Resuming(TrainerCallback):
    """Saves and restores snapshots. Our trainers choose data by the update's number, so none is skipped."""

    trainer: Trainer
    snapshots: Snapshots
    every: int
    other_state: Callable[[], bytes] | None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if last := self.snapshots.last:
            last.restore_optimiser(self.trainer.optimizer, self.trainer.lr_scheduler)
            state.global_step = self.trainer._globalstep_last_logged = last.step
        self._first = state.global_step

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # The last update is saved here, and not at its own end, because by now it has been logged.
        if state.global_step > self._first and state.global_step % self.every == 0:
            self._offer(state.global_step, final=False)
        torch.manual_seed(stable_number(args.seed, state.global_step, ranks.index()))  # for dropout

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._offer(state.global_step, final=True)

    def _offer(self, step: int, final: bool) -> None:
        weights = trained_weights(self.trainer.model)
        self.snapshots.offer(step, weights, self.trainer.optimizer, {}, final, self.other_state)


class _LimitingGrowth(TrainerCallback):
    def __init__(self) -> None:
        self._limit = GrowthLimit()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._limit.after_update()


class _SkipNonFiniteGradients(TrainerCallback):
    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Model, **_: Any
    ) -> None:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            warn(f"The gradient of update {state.global_step + 1} is not finite, and was not applied.")
            model.zero_grad(set_to_none=True)
