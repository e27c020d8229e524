"""Supervised training on demonstrations, with a loss on the demonstrator's own tokens only."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainingArguments

from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies.demonstrations import Demonstration
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.rollout import TokenSequence
from reflectgym.policies.scoring import score_tokens
from reflectgym.progress import progress
from reflectgym.trainers.arguments import train_quietly, trainer_arguments
from reflectgym.trainers.settings import WarmupSettings

MAX_LOGGED_STEPS = 200


def warm_start(
    policy: LocalPolicy,
    shown: Sequence[Demonstration],
    settings: WarmupSettings,
    seed: int,
    tracker: Tracker,
    gradient_checkpointing: bool = False,
) -> None:
    sequences = [policy.chat.as_rollout(one.episode, untrained=one.mistakes).sequence() for one in shown]
    steps = settings.epochs * math.ceil(len(sequences) / settings.batch_size)
    arguments = trainer_arguments(
        TrainingArguments,
        policy.model,
        output_dir=str(tracker.run.checkpoints),
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=steps // 20,
        adam_beta2=0.98,
        activation_checkpointing=gradient_checkpointing,
    )
    arguments.logging_steps = math.ceil(steps / MAX_LOGGED_STEPS)
    with progress("Warm start", steps) as advance:

        def report(step: int, logs: dict[str, float]) -> None:
            tracker.log(
                "warm_start", step, {name: logs[name] for name in ("loss", "grad_norm", "learning_rate")}
            )
            advance(arguments.logging_steps, f"loss {logs['loss']:.3f}")

        train_quietly(_Imitation(policy.model, arguments, sequences, report))
        advance(steps % arguments.logging_steps)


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
        return -score_tokens(model, inputs["rows"]).mean()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._report(self.state.global_step, logs)
