"""Supervised training, with a loss on the demonstrator's own tokens only."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from reflectgym.inference import ranks
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import STAND_IN, TokenSequence
from reflectgym.progress import progress
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly, trainer_arguments
from reflectgym.trainers.snapshots import Snapshots

MAX_LOGGED_STEPS = 200


class Recipe(Protocol):
    epochs: int
    batch_size: int
    learning_rate: float


def train_sft(
    model: Any,
    sequences: Sequence[TokenSequence],
    recipe: Recipe,
    seed: int,
    tracker: Tracker,
    phase: str,
    gradient_checkpointing: bool = False,
    lr_scheduler_type: str = "linear",
) -> None:
    orders = (
        torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed + epoch))
        for epoch in range(recipe.epochs)
    )
    batches = [
        [sequences[row] for row in rows.tolist()]
        for order in orders
        for rows in order.split(recipe.batch_size)
    ]
    steps, snapshots = len(batches), Snapshots(tracker.saves, phase)
    arguments = trainer_arguments(
        TrainingArguments,
        model,
        output_dir=str(tracker.run.checkpoints),
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type=lr_scheduler_type,
        warmup_steps=steps // 20,
        adam_beta2=0.98,
        activation_checkpointing=gradient_checkpointing,
    )
    arguments.logging_steps = math.ceil(steps / MAX_LOGGED_STEPS)
    with progress(phase.replace("_", " ").capitalize(), steps) as advance:

        def report(step: int, logs: dict[str, float]) -> None:
            metrics = {name: logs[name] for name in ("loss", "grad_norm", "learning_rate")}
            tracker.log(phase, step, metrics)
            advance(arguments.logging_steps, f"loss {logs['loss']:.3f}")

        done = snapshots.last.step if snapshots.last else 0
        advance(done - done % arguments.logging_steps)
        train_quietly(_Imitation(model, arguments, batches, report), snapshots, every=arguments.logging_steps)
        advance(steps % arguments.logging_steps)


class _Imitation(Trainer):
    def __init__(
        self,
        model: Any,
        arguments: Any,
        batches: Sequence[Sequence[TokenSequence]],
        report: Callable[[int, dict[str, float]], None],
    ) -> None:
        pace = range(len(batches) * ranks.count())
        super().__init__(model, arguments, data_collator=lambda rows: {"rows": rows}, train_dataset=pace)
        self._batches, self._report = batches, report

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        batch = self._batches[self.state.global_step]
        own = [batch[index] for index in ranks.share(len(batch))]
        # Ranks must make as many passes, also on an epoch's last batch, which may not divide among them.
        stand_ins = [STAND_IN] * (math.ceil(len(batch) / ranks.count()) - len(own))
        logprobs = score_tokens(model, own + stand_ins)[: sum(len(one.trained) for one in own)]
        # Gradients are averaged over ranks, and every token of the whole batch is to count alike.
        return -logprobs.sum() / (sum(len(one.trained) for one in batch) / ranks.count())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._report(self.state.global_step, logs)
