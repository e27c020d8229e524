"""What the warm start's trainer and RL's have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from reflectgym.inference import ranks
from reflectgym.inference.cpu.linears import training_linears
from reflectgym.io.cache import stable_number
from reflectgym.progress import warn
from reflectgym.trainers.snapshots import Snapshots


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
    made.mixed_precision = "no"  # whatever `accelerate config` says
    return made


def train_quietly(
    trainer: Any,
    snapshots: Snapshots | None = None,
    every: int = 1,
    notes: Callable[[], dict[str, Any]] = dict,
) -> None:
    """With `snapshots`, go on from the last, and offer one with its `notes` after `every` so many updates."""
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_SkipNonFiniteGradients)
    if snapshots:
        trainer.add_callback(_Resuming(trainer, snapshots, every, notes))
        if snapshots.last:
            snapshots.last.restore(trained_weights(trainer.model))
            if snapshots.last.is_final:
                return
    with training_linears(trainer.model):
        trainer.train()


def trained_weights(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class _Resuming(TrainerCallback):
    """Our trainers choose their data by the update's number, so none has to be skipped."""

    trainer: Any
    snapshots: Snapshots
    every: int
    notes: Callable[[], dict[str, Any]]

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if last := self.snapshots.last:
            last.restore_optimiser(self.trainer.optimizer, self.trainer.lr_scheduler)
            state.global_step = self.trainer._globalstep_last_logged = last.step
        self._first = state.global_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Here, and not at the end of the update before, because by now that has been logged.
        if state.global_step > self._first and state.global_step % self.every == 0:
            self._offer(state.global_step, final=False)
        torch.manual_seed(stable_number(args.seed, state.global_step, ranks.index()))  # for dropout

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._offer(state.global_step, final=True)

    def _offer(self, step: int, final: bool) -> None:
        weights = trained_weights(self.trainer.model)
        self.snapshots.offer(step, weights, self.trainer.optimizer, self.notes(), final)


class _SkipNonFiniteGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            warn(f"The gradient of update {state.global_step + 1} is not finite, and was not applied.")
            model.zero_grad(set_to_none=True)
