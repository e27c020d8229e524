"""On-policy distillation, and DGPO: the student samples, and a teacher scores its tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from reflectgym.algorithms.batch import Batch, LossBatch, Setup
from reflectgym.algorithms.ppo import PPO
from reflectgym.errors import InputError
from reflectgym.settings import NonNegative

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Distill(PPO):
    """A token's advantage is how much likelier a teacher finds it. That lowers the reverse KL."""

    name: str = "distill"
    teacher: str | None = None
    """A run's folder, or a model. It must have the student's tokenizer."""
    dgpo: bool = False
    """Whether to run PPO on the rewards, with the teacher's pull as a reward in failed episodes only."""
    teacher_weight: NonNegative = 0.001
    """The weight of that pull, under `algo.dgpo=true`."""

    def setup(self, run: Setup) -> None:
        if not self.teacher:
            raise InputError(f"algo={self.name} needs algo.teacher=, a run's folder or a model.")
        self.teacher_policy = run.load_policy(self.teacher)
        if self.dgpo:
            super().setup(run)

    def pull(self, batch: Batch) -> Tensor:
        """Each token's log-probability under the teacher, less that under the student."""
        gaps = batch.logprobs_under(self.teacher_policy) - batch.old_logprobs
        self.log("teacher_kl", -gaps.sum() / batch.mask.sum())
        return gaps

    def rewards(self, batch: Batch) -> Tensor:
        failed = batch.per_token([1 - episode.metrics["success"] for episode in batch.episodes])
        return batch.rewards + self.teacher_weight * failed * self.pull(batch)

    def advantages(self, batch: Batch) -> Tensor:
        return super().advantages(batch) if self.dgpo else self.pull(batch)

    def loss(self, batch: LossBatch) -> Tensor:
        return super().loss(batch) if self.dgpo else batch.policy_loss()

    def unread_settings(self) -> set[str]:
        of_dgpo = {"gamma", "level", "lambda", "critic_learning_rate", "value_weight", "teacher_weight"}
        return super().unread_settings() | (set() if self.dgpo else of_dgpo)
