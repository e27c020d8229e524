"""The built-in algorithms. Each is GRPO with a few other defaults."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from reflectgym.errors import InputError
from reflectgym.settings import Count, NonNegative, Section, Share

Loss = Literal["episode_mean", "token_mean", "token_sum", "cispo"]
Ratio = Literal["token", "geometric", "product", "none"]


@dataclass
class GRPO(Section):
    """Returns are standardised within a task's group, and each token's ratio is clipped."""

    section: ClassVar[str] = "algo"

    name: str = "grpo"
    """What `algo=` calls it. It belongs to the class, and can't be changed."""
    estimator: str = "grpo"
    """The estimator of advantages: a built-in one's name, or `file.py:function`."""
    gamma: Share = 0.95
    """The discount from step to step, for an estimator that takes one."""
    normalise_batch: bool = False
    """Whether the advantages are standardised over all of a step's episodes."""
    loss: Loss = "episode_mean"
    """How tokens are weighted in the loss."""
    ratio: Ratio = "token"
    """The importance ratio: each token's own, the geometric mean or the product of an episode's, or none."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped to 1 ± epsilon."""
    epsilon_high: NonNegative | None = None
    """The upper side of the clip, where it differs."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the policy at the start of RL."""
    resample: Count = 0
    """The most further rounds that replace groups with no advantage."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The name only labels results. With another one, they would be filed under the wrong algorithm.
        if self.name != self.__dataclass_fields__["name"].default:
            other = ALGORITHMS.get(self.name)
            remedy = f"Use {other.__name__}(), or label" if other else "Label"
            raise InputError(f"{type(self).__name__} is not {self.name}. {remedy} the run with name=.")
        if self.ratio == "product" and (self.beta or self.loss != "episode_mean"):
            raise InputError("algo.ratio=product, as in RLOO, takes algo.loss=episode_mean and no algo.beta.")


@dataclass
class DrGRPO(GRPO):
    """Returns are only centred, and token losses are divided by a constant."""

    name: str = "dr_grpo"
    estimator: str = "centred"
    loss: Loss = "token_sum"


@dataclass
class DAPO(GRPO):
    """Every token weighs the same, the upper clip is wider, and groups with no variance are replaced."""

    name: str = "dapo"
    loss: Loss = "token_mean"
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
    loss: Loss = "cispo"
    epsilon_high: NonNegative | None = 4.0


@dataclass
class RLOO(GRPO):
    """The baseline is the mean of the group's other returns, and the ratio is the whole episode's."""

    name: str = "rloo"
    estimator: str = "leave_one_out"
    ratio: Ratio = "product"


@dataclass
class ReinforcePP(GRPO):
    """There is no group baseline: returns are standardised over the whole step."""

    name: str = "reinforce_pp"
    estimator: str = "returns"
    normalise_batch: bool = True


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
    loss: Loss = "token_mean"


@dataclass
class TurnGRPO(GRPO):
    """Each step gets its own discounted return, less that of the other episodes at that step."""

    name: str = "turn_grpo"
    estimator: str = "turn_grpo"
    loss: Loss = "token_mean"


@dataclass
class RFT(GRPO):
    """Rejection sampling: each step imitates its own successful episodes."""

    name: str = "rft"
    estimator: str = "successes"
    loss: Loss = "token_mean"
    ratio: Ratio = "none"


@dataclass
class SFT(GRPO):
    """The supervised stages alone. It is the baseline for RL."""

    name: str = "sft"


ALGORITHMS: dict[str, type[GRPO]] = {
    kind.name: kind
    for kind in (GRPO, DrGRPO, DAPO, GSPO, CISPO, RLOO, ReinforcePP, GDPO, GiGPO, TurnGRPO, RFT, SFT)
}
"""Every built-in algorithm's class, by its name."""

RL_ALGORITHMS = tuple(name for name in ALGORITHMS if name not in (RFT.name, SFT.name))
"""The names of those that are not supervised training."""
