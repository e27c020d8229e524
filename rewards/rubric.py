"""The weighted set of reward modules that scores an environment's episodes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

from reflectgym.episode import Episode
from reflectgym.errors import InputError, RewardError, ServiceError, check_range, did_you_mean
from reflectgym.masking import mask_message
from reflectgym.outages import is_outage
from reflectgym.plugins import load_attribute
from reflectgym.progress import warn
from reflectgym.rewards.answer import FLOOR, UNSUPPORTED_SHARE, answer_reward
from reflectgym.rewards.calling import called, is_batched
from reflectgym.rewards.charges import MOST_CHARGE
from reflectgym.rewards.format import format_reward
from reflectgym.rewards.parameters import parameters_reward
from reflectgym.rewards.reflection import reflection_reward
from reflectgym.rewards.tool_match import tool_match_reward

RewardFunction = Callable[[Episode], float | None]

BUILT_IN: dict[str, tuple[RewardFunction, float]] = {
    "format": (format_reward, 0.10),
    "tool_match": (tool_match_reward, 0.15),
    "parameters": (parameters_reward, 0.15),
    "reflection": (reflection_reward, 0.10),
    "answer": (answer_reward, 1.00),
}
OWN_WEIGHT = 0.1
REWARDS_VERSION = 2  # part of the protocol: raise it when the same episode would get another return


@dataclass
class RewardSettings:
    """One reward's settings, which are `rewards.NAME.*`."""

    weight: float | None = None
    """Its weight. A built-in reward has its own, and yours gets 0.1. Below 0, yours is a penalty."""
    function: Any = None
    """Your function of an episode, or its `package.module:function`. None for a built-in reward."""
    binary: bool = False
    """Give full credit or none."""


def default_rewards() -> dict[str, RewardSettings]:
    """The settings of each built-in reward, by its name."""
    return {name: RewardSettings(weight) for name, (_, weight) in BUILT_IN.items()}


class Rubric:
    """The weighted rewards that score an environment's episodes.

    Args:
        settings: Changes to built-in rewards, and your own rewards, by name.
        reflection: The environment's. An answer that a review can revise may earn less.

    Raises:
        InputError: A name, a weight or a function can't be used.
    """

    def __init__(
        self, settings: Mapping[str, RewardSettings] | None = None, reflection: str = "both"
    ) -> None:
        self.settings = {**default_rewards(), **(settings or {})}
        self._functions = {name: _function(name, module) for name, module in self.settings.items()}
        self.weights = {name: _weight(name, module) for name, module in self.settings.items()}
        self._batched = {name: function for name, function in self._functions.items() if is_batched(function)}
        self._deferrals = 0
        # A penalty may fall on the right answer and spare the wrong one, so its size counts like a bonus's.
        process = {name: abs(weight) for name, weight in self.weights.items() if name != "answer"}
        charges = MOST_CHARGE * sum(weight for name, weight in process.items() if name in BUILT_IN)
        floor = self.weights["answer"] * (FLOOR if reflection in ("final", "both") else UNSUPPORTED_SHARE)
        if round(sum(process.values()) - (floor - charges), 9) > 0:
            warn(
                f"A wrong answer can outrank a right one: it may earn {sum(process.values()):g} from the "
                f"other rewards, and a right one as little as {floor - charges:g} in all. "
                "Raise rewards.answer.weight."
            )

    @property
    def batched_names(self) -> list[str]:
        """The names of the rewards that score finished episodes together."""
        return list(self._batched)

    def check(self) -> None:
        """Let each batched reward that has a `check` method make sure that it can work."""
        for function in self._batched.values():
            getattr(function, "check", lambda: None)()

    def scores(self, episode: Episode) -> dict[str, float]:
        """Score the episode so far, with all but the batched rewards.

        Args:
            episode: An episode, finished or not.

        Returns:
            Each reward's unweighted score, by its name. Rewards that don't apply are left out.

        Raises:
            RewardError: A reward raised, or returned something that is not a score.
            ServiceError: A service behind a reward is down.
        """
        scores: dict[str, float] = {}
        for name, function in self._functions.items():
            try:
                score = None if name in self._batched else called(function, episode)
            except Exception as error:
                score = error
            if score is not None:
                scores[name] = self._checked(name, episode, score)
        return scores

    @property
    def is_deferred(self) -> bool:
        """Whether an episode that ends is left without its batched rewards."""
        return bool(self._deferrals)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For a while, leave the batched rewards to a later call of `final_scores`."""
        self._deferrals += 1
        try:
            yield
        finally:
            self._deferrals -= 1

    def final_scores(self, episodes: Sequence[Episode]) -> list[dict[str, float] | ServiceError]:
        """Score finished episodes with the batched rewards.

        Args:
            episodes: The episodes, all of which each reward gets in one call.

        Returns:
            For each episode, the weighted rewards to add to its last step, or the outage that it met.

        Raises:
            RewardError: A reward raised, or returned something that is not a score for each episode.
        """
        rewards: list[dict[str, float]] = [{} for _ in episodes]
        outages: dict[int, ServiceError] = {}
        for name, function in self._batched.items() if episodes else ():
            try:
                scores = called(function, list(episodes))
            except Exception as error:
                scores = [error] * len(episodes)
            scores = scores.tolist() if hasattr(scores, "tolist") else scores
            if not isinstance(scores, list | tuple) or len(scores) != len(episodes):
                raise RewardError(
                    f"The batched reward {name!r} must return a score for each of its {len(episodes)} "
                    f"episodes, and returned {scores!r:.80}."
                )
            for index, score in enumerate(scores):
                try:
                    if score is not None:
                        rewards[index][name] = self.weights[name] * self._checked(
                            name, episodes[index], score
                        )
                except ServiceError as error:
                    outages[index] = error
        return [outages.get(index, own) for index, own in enumerate(rewards)]

    def finish(self, episodes: Sequence[Episode]) -> None:
        """Add the batched rewards to each episode's last step. An outage raises its `ServiceError`."""
        for episode, rewards in zip(episodes, self.final_scores(episodes), strict=True):
            if isinstance(rewards, ServiceError):
                raise rewards
            episode.steps[-1].rewards |= rewards

    def _checked(self, name: str, episode: Episode, score: Any) -> float:
        where = f"The reward {name!r}, on task {episode.task.id},"
        if isinstance(score, Exception):
            kind = ServiceError if is_outage(score) else RewardError
            raise kind(f"{where} raised {mask_message(f'{type(score).__name__}: {score}')}") from score
        if not isinstance(score, Real) or not -1 <= float(score) <= 1:
            raise RewardError(f"{where} returned {score!r}. Return a number from -1 to 1, or None.")
        return float(math.isclose(score, 1) if self.settings[name].binary else score)

    def change(self, before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
        """A step's reward from each module, so that an episode's rewards sum to its final weighted score."""
        return {
            name: weight * (after.get(name, 0.0) - before.get(name, 0.0))
            for name, weight in self.weights.items()
            if name in before or name in after
        }


def _function(name: str, settings: RewardSettings) -> RewardFunction:
    function = settings.function
    if function is None and name not in BUILT_IN:
        raise InputError(
            f"There is no reward named {name}.{did_you_mean(name, BUILT_IN)} "
            f"To add your own, set rewards.{name}.function=package.module:function."
        )
    function = load_attribute(function) if isinstance(function, str) else function or BUILT_IN[name][0]
    if not callable(function):
        raise InputError(f"rewards.{name}.function={settings.function} is not a function.")
    return function


def _weight(name: str, settings: RewardSettings) -> float:
    if settings.weight is None:
        return BUILT_IN[name][1] if name in BUILT_IN else OWN_WEIGHT
    check_range(f"rewards.{name}.weight", settings.weight, 0 if name in BUILT_IN else -1e6, 1e6)
    return float(settings.weight)
