"""Advantage estimators: pure functions from one task's episodes to an advantage for each step of each."""

from collections.abc import Callable, Sequence
from statistics import mean, stdev

from reflectgym.episode import Episode

Estimator = Callable[[Sequence[Episode]], list[list[float]]]

# Returns are sums of floats, so equal scores reached by different paths differ in their last digits.
EQUAL_WITHIN = 1e-9


def grpo(group: Sequence[Episode]) -> list[list[float]]:
    """Each episode's return, standardised within the group, at every one of its steps."""
    advantages = standardise([episode.total_reward for episode in group])
    return [[advantage] * len(episode.steps) for episode, advantage in zip(group, advantages, strict=True)]


def standardise(values: Sequence[float]) -> list[float]:
    if max(values) - min(values) < EQUAL_WITHIN:
        return [0.0] * len(values)
    centre, spread = mean(values), stdev(values)
    return [(value - centre) / (spread + 1e-4) for value in values]
