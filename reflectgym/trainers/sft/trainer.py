"""Supervised training, with a loss on the demonstrator's own tokens only."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model
from reflectgym.inference.cpu.memory import return_freed_memory
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import STAND_IN, TokenSequence
from reflectgym.progress import progress
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly, trainer_arguments
from reflectgym.trainers.snapshots import Snapshots

MAX_LOGGED_STEPS = 200


class SFTSettings(Protocol):
    """What supervised training reads from a group of settings."""

    epochs: int
    batch_size: int
    learning_rate: float


def train_sft(
    model: Model,
    examples: Sequence[Sequence[TokenSequence]],
    settings: SFTSettings,
    seed: int,
    tracker: Tracker,
    phase: str,
    gradient_checkpointing: bool = False,
    lr_scheduler_type: str = "linear",
    snapshot: str | None = None,
    steps_before: int = 0,
) -> None:
    """Train a model's trainable weights on token sequences, in place.

    Args:
        model: The model.
        examples: Each one's sequences, with the positions that get a loss.
        settings: The epochs, the batch size and the learning rate.
        seed: The seed of the examples' order and of dropout.
        tracker: Where metrics and snapshots go. Training goes on from any snapshot of this phase.
        phase: The name that metrics and snapshots are kept under.
        gradient_checkpointing: Whether to compute activations again in the backward pass.
        lr_scheduler_type: The name of transformers' learning-rate schedule.
        snapshot: The name of the snapshot, where a phase trains more than once.
        steps_before: The updates that the phase has made already, which the logged steps follow.
    """
    orders = (
        torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed + epoch))
        for epoch in range(settings.epochs)
    )
    batches = [
        [sequence for row in rows.tolist() for sequence in examples[row]]
        for order in orders
        for rows in order.split(settings.batch_size)
    ]
    steps, snapshots = len(batches), Snapshots(tracker.saves, snapshot or phase)
    arguments = trainer_arguments(
        TrainingArguments,
        model,
        output_dir=str(tracker.run.checkpoints),
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=lr_scheduler_type,
        warmup_steps=steps // 20,
        adam_beta2=0.98,
        activation_checkpointing=gradient_checkpointing,
    )
    arguments.logging_steps = math.ceil(steps / MAX_LOGGED_STEPS)
    with progress(phase.replace("_", " ").capitalize(), steps) as advance:

        def report(step: int, logs: dict[str, float]) -> None:
            metrics = {name: logs[name] for name in ("loss", "grad_norm", "learning_rate")}
            tracker.log(phase, steps_before + step, metrics)
            advance(arguments.logging_steps, f"loss {logs['loss']:.3f}")

        done = snapshots.last.step if snapshots.last else 0
        advance(done - done % arguments.logging_steps)
        train_quietly(
            _SFTTrainer(model, arguments, batches, report), snapshots, every=arguments.logging_steps
        )
        advance(steps % arguments.logging_steps)
    return_freed_memory()  # or the sampler's cache would come on top of it


class _SFTTrainer(Trainer):
    def __init__(
        self,
        model: Model,
        arguments: TrainingArguments,
        batches: Sequence[Sequence[TokenSequence]],
        report: Callable[[int, dict[str, float]], None],
    ) -> None:
        # The trainer only counts these rows. Each update takes its batch by its number.
        rows = range(len(batches) * ranks.count())
        super().__init__(model, arguments, data_collator=lambda drawn: {"rows": drawn}, train_dataset=rows)
        self._batches, self._report = batches, report

    def compute_loss(self, model: Model, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        batch = self._batches[self.state.global_step]
        own = [batch[index] for index in ranks.share(len(batch))]
        # Every rank must make the same number of passes, even if an epoch's last batch doesn't divide.
        stand_ins = [STAND_IN] * (math.ceil(len(batch) / ranks.count()) - len(own))
        logprobs = score_tokens(model, own + stand_ins)[: sum(len(one.trained) for one in own)]
        if any(one.weights for one in own):
            weights = [weight for one in own for weight in one.weights or [1.0] * len(one.trained)]
            logprobs = logprobs * logprobs.new_tensor(weights)
        # Gradients are averaged over ranks, and every token of the whole batch is to count alike.
        return -logprobs.sum() / (sum(len(one.trained) for one in batch) / ranks.count())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._report(self.state.global_step, logs)
