"""IGPO: a step is paid for how much likelier it makes the gold answer. It needs no labels for calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean, pstdev
from typing import Literal

from reflectgym.algorithms.advantages import EQUAL_WITHIN, discounted
from reflectgym.algorithms.base import ESTIMATOR_SETTINGS, GRPO, Loss
from reflectgym.algorithms.batch import Batch, Setup
from reflectgym.errors import InputError
from reflectgym.settings import Share


@dataclass
class IGPO(GRPO):
    """A step's reward is the rise in the policy's own belief in the gold answer. The last has the return."""

    name: str = "igpo"
    gamma: Share = 1.0
    loss_: Loss = "token_mean"
    gain: Literal["log_probability", "probability"] = "log_probability"
    """The belief: the mean log-probability of the answer's tokens, or the exponential of that."""
    pooling: Literal["separate", "joint"] = "separate"
    """Whether a group's gains and its returns are standardised apart, or together."""
    lead: str = "<answer>"
    """The text after which the gold answer is scored."""

    def setup(self, run: Setup) -> None:
        if lacking := next((task for task in run.tasks if not (task.answers and task.answers[0])), None):
            raise InputError(f"algo={self.name} needs a gold answer, and the task {lacking.id} has none.")

    def advantages(self, batch: Batch) -> list[list[float]]:
        beliefs = batch.logprobs_before_steps([e.task.answers[0] for e in batch.episodes], self.lead)
        if self.gain == "probability":
            beliefs = [[math.exp(value) for value in steps] for steps in beliefs]
        by_episode = iter([[after - before for before, after in pairwise(steps)] for steps in beliefs])
        advantages = []
        for group in batch.groups:
            gains = list(islice(by_episode, len(group)))
            pools = [gain for steps in gains for gain in steps], [one.episode.total_reward for one in group]
            of_gains, of_returns = pools if self.pooling == "separate" else [pools[0] + pools[1]] * 2
            for steps, outcome in zip(gains, pools[1], strict=True):
                rewards = [*z_scores(steps, of_gains), *z_scores([outcome], of_returns)]
                advantages.append(discounted(rewards, self.gamma))
            for gain in pools[0]:
                self.log("information_gain", gain)
        return advantages

    def unread_settings(self) -> set[str]:
        return super().unread_settings() - {"gamma"} | ESTIMATOR_SETTINGS


def z_scores(values: Sequence[float], pool: Sequence[float]) -> list[float]:
    """Standardise by a pool's mean and population standard deviation, with the floor of IGPO's authors."""
    if not values or (spread := pstdev(pool)) < EQUAL_WITHIN:
        return [0.0] * len(values)
    return [(value - fmean(pool)) / math.sqrt(spread**2 + 1e-8) for value in values]
