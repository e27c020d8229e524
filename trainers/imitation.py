"""Supervised training, with a loss on the demonstrator's own tokens only."""

import math
from collections.abc import Callable, Sequence
from statistics import mean
from typing import Any, Protocol

from torch import Tensor
from transformers import Trainer, TrainingArguments

from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies import ranks
from reflectgym.policies.rollout import TokenSequence
from reflectgym.policies.scoring import score_tokens
from reflectgym.progress import progress
from reflectgym.trainers.arguments import train_quietly, trainer_arguments

MAX_LOGGED_STEPS = 200


class Recipe(Protocol):
    epochs: int
    batch_size: int
    learning_rate: float


def imitate(
    model: Any,
    sequences: Sequence[TokenSequence],
    recipe: Recipe,
    seed: int,
    tracker: Tracker,
    phase: str,
    gradient_checkpointing: bool = False,
    lr_scheduler_type: str = "linear",
) -> list[dict[str, float]]:
    """Returns what it logged."""
    logged: list[dict[str, float]] = []
    steps = recipe.epochs * math.ceil(len(sequences) / recipe.batch_size)
    arguments = trainer_arguments(
        TrainingArguments,
        model,
        output_dir=str(tracker.run.checkpoints),
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=recipe.batch_size // ranks.count(),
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
            logged.append({"step": step, **metrics})
            advance(arguments.logging_steps, f"loss {logs['loss']:.3f}")

        train_quietly(_Imitation(model, arguments, sequences, report))
        advance(steps % arguments.logging_steps)
    return logged


class _Imitation(Trainer):
    def __init__(
        self,
        model: Any,
        arguments: Any,
        sequences: Sequence[TokenSequence],
        report: Callable[[int, dict[str, float]], None],
    ) -> None:
        super().__init__(model, arguments, data_collator=lambda rows: {"rows": rows}, train_dataset=sequences)
        self._report = report

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        logprobs = score_tokens(model, inputs["rows"])
        # Gradients are averaged over ranks, and every token of the whole batch is to count alike.
        return -logprobs.sum() / mean(ranks.gathered([len(logprobs)]))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._report(self.state.global_step, logs)
