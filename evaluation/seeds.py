"""Statistics over a seeds-by-tasks array of scores. Intervals resample both the seeds and the tasks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from reflectgym.evaluation.statistics import RESAMPLES, percentiles

Statistic = Callable[..., float]  # of each method's mean score at each seed


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def mean(runs: np.ndarray) -> float:
    return float(runs.mean())


def interquartile_mean(runs: np.ndarray) -> float:
    """Of whole runs. That of single tasks, whose scores are mostly 0 or 1, would say little."""
    cut = len(runs) // 4
    return float(np.sort(runs)[cut : len(runs) - cut].mean())


def difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(first.mean() - second.mean())


def chance_of_improvement(first: np.ndarray, second: np.ndarray) -> float:
    """That a run of the first method beats a run of the second. A tie counts as half."""
    return float((np.sign((first[:, None] - second).round(12)) + 1).mean() / 2)


def estimate(statistic: Statistic, *scores: np.ndarray, paired: bool = False) -> Estimate:
    """All arrays have the same tasks, which are drawn jointly. If `paired`, so are their seeds."""
    generator, tasks, values = np.random.default_rng(0), scores[0].shape[1], []
    for _ in range(RESAMPLES):
        weights = np.bincount(generator.integers(tasks, size=tasks), minlength=tasks) / tasks
        seeds = [generator.integers(len(array), size=len(array)) for array in scores]
        drawn = [(array @ weights)[seeds[0 if paired else index]] for index, array in enumerate(scores)]
        values.append(statistic(*drawn))
    return Estimate(statistic(*(array.mean(1) for array in scores)), *percentiles(values))
