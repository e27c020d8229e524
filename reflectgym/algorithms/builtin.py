"""The algorithms that are GRPO with a few other defaults."""

from dataclasses import dataclass
from typing import Literal

from reflectgym.algorithms.base import GRPO, Loss, Ratio
from reflectgym.settings import Count, NonNegative


@dataclass
class DrGRPO(GRPO):
    """Returns are only centred, and token losses are divided by a constant."""

    name: str = "dr_grpo"
    estimator: str = "centred"
    loss_: Loss = "token_sum"


@dataclass
class DAPO(GRPO):
    """Every token weighs the same, the upper clip is wider, and groups with no variance are replaced."""

    name: str = "dapo"
    loss_: Loss = "token_mean"
    epsilon_high: NonNegative | None = 0.28
    resample: Count = 2


@dataclass
class GSPO(GRPO):
    """An episode has one ratio, the geometric mean of its tokens'."""

    name: str = "gspo"
    ratio: Ratio = "geometric"
    epsilon: NonNegative = 3e-4
    epsilon_high: NonNegative | None = 4e-4


@dataclass
class CISPO(GRPO):
    """The ratio is a weight with no gradient, capped at 5, so that no token is dropped."""

    name: str = "cispo"
    loss_: Loss = "cispo"
    epsilon_high: NonNegative | None = 4.0


@dataclass
class RLOO(GRPO):
    """The baseline is the mean of the group's other returns, and the ratio is the whole episode's."""

    name: str = "rloo"
    estimator: str = "leave_one_out"
    ratio: Ratio = "product"


@dataclass
class ReinforcePP(GRPO):
    """There is no group baseline: returns are standardised over all the step's tokens."""

    name: str = "reinforce_pp"
    estimator: str = "returns"
    normalise_batch: bool = True
    normalise_over: Literal["episodes", "tokens"] = "tokens"
    loss_: Loss = "token_mean"


@dataclass
class GDPO(GRPO):
    """Each reward is standardised apart, and their weighted sum is standardised over the step."""

    name: str = "gdpo"
    estimator: str = "gdpo"
    normalise_batch: bool = True


@dataclass
class GiGPO(GRPO):
    """A step is also compared with the group's steps that follow the same result."""

    name: str = "gigpo"
    estimator: str = "gigpo"
    loss_: Loss = "token_mean"


@dataclass
class TurnGRPO(GRPO):
    """Each step gets its own discounted return, less that of the other episodes at that step."""

    name: str = "turn_grpo"
    estimator: str = "turn_grpo"
    loss_: Loss = "token_mean"


@dataclass
class RFT(GRPO):
    """Rejection sampling: each step imitates its own successful episodes."""

    name: str = "rft"
    estimator: str = "successes"
    loss_: Loss = "token_mean"
    ratio: Ratio = "none"


@dataclass
class SFT(GRPO):
    """The supervised stages alone. It is the baseline for RL."""

    name: str = "sft"
