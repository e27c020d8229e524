"""`GRPO`, which every algorithm extends: its fields are settings, and its methods are the hooks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from reflectgym.algorithms.advantages import find_estimator, normalise_batch, takes_gamma
from reflectgym.algorithms.batch import Batch, LossBatch, Setup
from reflectgym.algorithms.history import History
from reflectgym.algorithms.sampler import Sampler
from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.policies.rollout import Rollout
from reflectgym.settings import Count, NonNegative, Section, Share

if TYPE_CHECKING:
    from torch import Tensor

Loss = Literal["episode_mean", "token_mean", "token_sum", "cispo"]
Ratio = Literal["token", "geometric", "product", "none"]


@dataclass
class GRPO(Section):
    """Returns are standardised within a task's group, and each token's ratio is clipped.

    A step calls `next_tasks`, `rollout` and `advantages`, and then `loss` for each backward pass.
    The attributes that a subclass sets are saved with the run, unless their names start with `_`.
    """

    section: ClassVar[str] = "algo"

    name: str = "grpo"
    """What `algo=` calls it. It belongs to the class, and can't be changed."""
    estimator: str = "grpo"
    """The estimator of advantages: a built-in one's name, or `file.py:function`."""
    gamma: Share = 0.95
    """The discount from step to step, for an estimator that takes one."""
    normalise_batch: bool = False
    """Whether the advantages are standardised over the whole step."""
    normalise_over: Literal["episodes", "tokens"] = "episodes"
    """What counts once in that standardisation."""
    loss_: Loss = "episode_mean"
    """How tokens are weighted in the loss. In Python it is `loss_`, since `loss` is a method."""
    ratio: Ratio = "token"
    """The importance ratio: each token's own, the geometric mean or the product of an episode's, or none."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped to 1 ± epsilon."""
    epsilon_high: NonNegative | None = None
    """The upper side of the clip, where it differs."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the policy at the start of RL."""
    resample: Count = 0
    """The most further rounds that replace groups to which `algo.estimator` gives no advantage."""
    skip_after: Count = 0
    """A task is passed over if its last so many groups were all solved, or all failed. 0 passes none."""
    skip_retry: Share = 0.1
    """The chance that such a task is played even so, since the policy changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The name only labels results. With another one, they would be filed under the wrong algorithm.
        if self.name != self.__dataclass_fields__["name"].default and ":" not in self.name:
            other = next((kind for kind in _family(GRPO) if kind.name == self.name), None)
            remedy = f"Use {other.__name__}(), or label" if other else "Label"
            raise InputError(f"{type(self).__name__} is not {self.name}. {remedy} the run with name=.")
        if self.ratio == "product" and (self.beta or self.loss_ != "episode_mean"):
            raise InputError("algo.ratio=product, as in RLOO, takes algo.loss=episode_mean and no algo.beta.")

    @property
    def uses_reference(self) -> bool:
        """Whether batches have `reference_logprobs`, which cost a forward pass."""
        return self.beta > 0

    def setup(self, run: Setup) -> None:
        """Make any state and trainable parts. It also runs before a resume restores them.

        Args:
            run: The train tasks, the policy's width, and the ways to make parts.
        """

    def next_tasks(self, history: History) -> Sequence[Task]:
        """Choose the tasks to play. By default they come in shuffled passes.

        Args:
            history: The train tasks, and how each has gone.

        Returns:
            `history.count` of `history.tasks`.
        """

        def is_settled(task: Task) -> bool:
            recent = [one.success for one in history.outcomes.get(task.id, ())][-self.skip_after :]
            return 0 < self.skip_after <= len(recent) and set(recent) in ({0}, {1})

        def next_task() -> Task:
            # After a whole pass of settled tasks, there is no better one to find.
            for _ in history.tasks:
                if (
                    not is_settled(task := next(history.schedule))
                    or history.random.random() < self.skip_retry
                ):
                    return task
            return next(history.schedule)

        return [next_task() for _ in range(history.count)]

    def rollout(self, tasks: Sequence[Task], sampler: Sampler) -> Sequence[Sequence[Rollout]]:
        """Play a group of each task.

        Args:
            tasks: What `next_tasks` chose.
            sampler: Plays episodes, from the start or as branches.

        Returns:
            For each task, up to `sampler.group_size` rollouts to train on.
        """
        return sampler.play(tasks, sampler.group_size)

    def advantages(self, batch: Batch) -> Any:
        """Say how much to reinforce each episode, step or token. By default `estimator` does.

        Args:
            batch: All the groups of the step.

        Returns:
            Anything that `batch.per_token` takes. This method returns a tensor of [episodes, tokens].
        """
        estimate = find_estimator(self.estimator, self.gamma, batch.reward_weights)
        by_step = [steps for group in batch.groups for steps in estimate([one.episode for one in group])]
        if self.normalise_batch and self.normalise_over == "tokens":
            return batch.whiten(batch.per_token(by_step))
        return batch.per_token(normalise_batch(by_step) if self.normalise_batch else by_step)

    def loss(self, batch: LossBatch) -> Tensor:
        """Compute what to minimise. By default it is TRL's clipped loss.

        Args:
            batch: The episodes of one backward pass.

        Returns:
            One number. An update averages those of its passes.
        """
        return batch.policy_loss()

    def log(self, name: str, value: float | Tensor) -> None:
        """Log a metric from any hook. The step's mean of it is `algo/NAME`.

        Args:
            name: The metric's name.
            value: One number.
        """
        number = value.detach() if hasattr(value, "detach") else value
        vars(self).setdefault("_logged", []).append((f"algo/{name}", float(number)))

    def unread_settings(self) -> set[str]:
        """The settings that do nothing, given the others. Giving one to a built-in algorithm is warned of."""
        unread = {
            "gamma": not takes_gamma(self.estimator),
            "epsilon": self.ratio == "none" or (self.loss_ == "cispo" and self.epsilon_high is not None),
            "epsilon_high": self.ratio == "none",
            "normalise_over": not self.normalise_batch,
            "skip_retry": not self.skip_after,
        }
        return set(filter(unread.get, unread))


ESTIMATOR_SETTINGS = {"estimator", "normalise_batch", "normalise_over"}
"""These are read only by GRPO's own `advantages`."""


def _family(kind: type[GRPO]) -> Iterator[type[GRPO]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
