"""Advantage estimators: pure functions from one task's episodes to an advantage for each step of each."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from statistics import fmean, stdev

from reflectgym.episode import Episode
from reflectgym.errors import InputError, ReflectGymError, check_choice
from reflectgym.plugins import load_attribute

Advantages = list[list[float]]
"""A list for each episode, with a number for each of its steps."""

Estimator = Callable[[Sequence[Episode]], Advantages]
"""A function from the episodes of one task to their advantages."""

# Returns are sums of floats, so equal scores reached by different paths differ in their last digits.
EQUAL_WITHIN = 1e-9
SPREAD_FLOOR = 1e-4  # added to a standard deviation before dividing by it


def grpo(group: Sequence[Episode]) -> Advantages:
    """Standardise the episodes' returns within the group, as GRPO does.

    Each return, less the group's mean, is divided by the group's sample standard deviation.

    Args:
        group: The episodes of one task.

    Returns:
        For each episode, the same advantage at every step.
    """
    return at_every_step(group, standardise(_returns(group)))


def centred(group: Sequence[Episode]) -> Advantages:
    """Subtract the group's mean from each return, with no scaling, as Dr. GRPO does.

    Args:
        group: The episodes of one task.

    Returns:
        For each episode, the same advantage at every step.
    """
    return at_every_step(group, _centre(_returns(group)))


def leave_one_out(group: Sequence[Episode]) -> Advantages:
    """Subtract the mean of the other episodes' returns from each return, as RLOO does.

    Args:
        group: The episodes of one task.

    Returns:
        For each episode, the same advantage at every step.
    """
    scale = len(group) / max(1, len(group) - 1)
    return at_every_step(group, [value * scale for value in _centre(_returns(group))])


def returns(group: Sequence[Episode]) -> Advantages:
    """Use each return as it is, as REINFORCE++ does before it standardises the whole step.

    There is no baseline unless `algo.normalise_batch` is on.

    Args:
        group: The episodes of one task.

    Returns:
        For each episode, the same advantage at every step.
    """
    return at_every_step(group, _returns(group))


def successes(group: Sequence[Episode]) -> Advantages:
    """Use each episode's `success` metric, so that training imitates the successful ones.

    Args:
        group: The episodes of one task.

    Returns:
        For each episode, the same advantage at every step.
    """
    return at_every_step(group, [episode.metrics["success"] for episode in group])


def gdpo(group: Sequence[Episode], weights: Mapping[str, float]) -> Advantages:
    """Standardise each reward on its own within the group, and then weight and sum them, as GDPO does.

    Args:
        group: The episodes of one task.
        weights: Each reward's weight, by its name.

    Returns:
        For each episode, the same advantage at every step.
    """
    totals = [0.0] * len(group)
    for name, weight in weights.items():
        scores = [sum(step.rewards.get(name, 0) for step in e.steps) / (weight or 1) for e in group]
        totals = [total + weight * value for total, value in zip(totals, standardise(scores), strict=True)]
    return at_every_step(group, totals)


def gigpo(group: Sequence[Episode], gamma: float) -> Advantages:
    """Add a step's own advantage to its episode's GRPO advantage, as GiGPO does.

    A step's own is its discounted return to come, standardised among the group's steps that follow the
    same tool results. First steps are compared with each other.

    Args:
        group: The episodes of one task.
        gamma: The discount from step to step.

    Returns:
        For each episode, an advantage of each step's own.
    """
    advantages, to_come = grpo(group), [_returns_to_come(episode, gamma) for episode in group]
    anchored: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for index, episode in enumerate(group):
        # Steps are matched by their results, since an observation also says how many steps are left.
        seen = [tuple(result.text for result in step.results) or step.observation for step in episode.steps]
        for step, anchor in enumerate([None, *seen[:-1]]):
            anchored[anchor].append((index, step))
    for places in anchored.values():
        values = standardise([to_come[index][step] for index, step in places])
        for (index, step), value in zip(places, values, strict=True):
            advantages[index][step] += value
    return advantages


def turn_credit(group: Sequence[Episode], gamma: float) -> Advantages:
    """Give each step its discounted return to come, less the mean of the other episodes' at that step.

    The baseline never depends on the episode's own choices, so stopping early or late biases nothing.
    It is 0 at a step that no other episode reached.

    Args:
        group: The episodes of one task.
        gamma: The discount from step to step.

    Returns:
        For each episode, an advantage of each step's own.
    """
    to_come = [_returns_to_come(episode, gamma) for episode in group]

    def credit(own: list[float], step: int) -> float:
        others = [other[step] for other in to_come if other is not own and step < len(other)]
        return _snapped(own[step] - fmean(others or [0]))

    return [[credit(own, step) for step in range(len(own))] for own in to_come]


def turn_grpo(group: Sequence[Episode], gamma: float) -> Advantages:
    """Divide `turn_credit` by its root mean square over the group's steps.

    Args:
        group: The episodes of one task.
        gamma: The discount from step to step.

    Returns:
        For each episode, an advantage of each step's own.
    """
    credits = turn_credit(group, gamma)
    spread = fmean(value**2 for steps in credits for value in steps) ** 0.5
    return [[value / (spread + SPREAD_FLOOR) for value in steps] for steps in credits]


ESTIMATORS: dict[str, Callable[..., Advantages]] = {
    function.__name__: function
    for function in (grpo, centred, leave_one_out, returns, successes, gdpo, gigpo, turn_credit, turn_grpo)
}


def find_estimator(
    name: str | Callable[..., Advantages], gamma: float, weights: Mapping[str, float]
) -> Estimator:
    """Find an estimator by its name.

    Args:
        name: A built-in estimator's name, `file.py:function`, `package.module:function`, or the function.
        gamma: The discount, which is passed on if the function has a parameter `gamma`.
        weights: The rewards' weights, which are passed on if it has a parameter `weights`.

    Returns:
        A function of a group alone, which checks what the estimator returns.

    Raises:
        InputError: There is no such estimator, or it can't be called with a list of episodes.
    """
    function = _function(name)
    try:
        signature = inspect.signature(function)
        extras = {k: v for k, v in {"gamma": gamma, "weights": weights}.items() if k in signature.parameters}
        signature.bind([], **extras)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"algo.estimator={name} must be callable with a list of episodes: {error}."
        ) from error

    def estimate(group: Sequence[Episode]) -> Advantages:
        try:
            advantages = [[float(value) for value in steps] for steps in function(group, **extras)]
            if [len(steps) for steps in advantages] != [len(episode.steps) for episode in group]:
                raise ValueError("the lengths are not those of the episodes")
            if not all(math.isfinite(value) for steps in advantages for value in steps):
                raise ValueError("some are not finite")
        except Exception as error:
            raise ReflectGymError(
                f"algo.estimator={name} must return a list for each episode, with a number "
                f"for each of its steps. {type(error).__name__}: {error}"
            ) from error
        return advantages

    return estimate


def _function(name: str | Callable[..., Advantages]) -> Callable[..., Advantages]:
    if callable(name):
        return name
    if ":" not in name:
        check_choice("algo.estimator", name, ESTIMATORS)
    return ESTIMATORS.get(name) or load_attribute(name)


def takes_gamma(name: str) -> bool:
    """Whether the estimator of this name reads `algo.gamma`."""
    find_estimator(name, 1, {})
    return "gamma" in inspect.signature(_function(name)).parameters


def normalise_batch(batch: Advantages) -> Advantages:
    """Standardise advantages over all of a step's episodes, whatever their task.

    Args:
        batch: The advantages of every episode. Each episode counts once, with the mean of its steps.

    Returns:
        The standardised advantages, in the same shape.
    """
    means = [fmean(steps) for steps in batch]
    centre, spread = fmean(means), stdev(means) if len(means) > 1 else 0
    return [[_snapped(value - centre) / (spread + SPREAD_FLOOR) for value in steps] for steps in batch]


def standardise(values: Sequence[float]) -> list[float]:
    """Subtract the mean, and divide by the sample standard deviation plus 1e-4.

    Args:
        values: One or more numbers.

    Returns:
        The standardised numbers. They are exactly 0 if the values differ only by rounding.
    """
    spread = stdev(values) if len(values) > 1 else 0
    return [value / (spread + SPREAD_FLOOR) for value in _centre(values)]


def discounted(rewards: Sequence[float], gamma: float) -> list[float]:
    """Add to each reward the discounted sum of those after it.

    Args:
        rewards: A reward for each step, in order.
        gamma: The discount from step to step.

    Returns:
        Each step's return to come.
    """
    return list(accumulate(reversed(rewards), lambda later, reward: reward + gamma * later))[::-1]


def at_every_step(group: Sequence[Episode], values: Sequence[float]) -> Advantages:
    """Give each step its episode's value.

    Args:
        group: The episodes of one task.
        values: A number for each episode.

    Returns:
        For each episode, the same advantage at every step.
    """
    return [[value] * len(episode.steps) for episode, value in zip(group, values, strict=True)]


def _centre(values: Sequence[float]) -> list[float]:
    centre = fmean(values)
    return [_snapped(value - centre) for value in values]


def _snapped(value: float) -> float:
    return 0.0 if abs(value) < EQUAL_WITHIN else value


def _returns(group: Sequence[Episode]) -> list[float]:
    return [episode.total_reward for episode in group]


def _returns_to_come(episode: Episode, gamma: float) -> list[float]:
    return discounted([sum(step.rewards.values()) for step in episode.steps], gamma)
