"""Statistics over a seeds-by-tasks array of scores. Intervals allow for other seeds and other tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.special import chdtri, expit, logit, ndtri, stdtrit

from reflectgym.evaluation.statistics import (
    TAIL,
    Clusters,
    Interval,
    limits_of,
    mean_interval,
    share_interval,
)

Statistic = Callable[..., float]  # It takes an array for each method, of its runs' mean scores.


@dataclass(frozen=True)
class Estimate:
    """A value, and the two ends of its 95% interval."""

    value: float
    low: float
    high: float


def mean(runs: np.ndarray) -> float:
    """The mean of the runs' scores."""
    return float(runs.mean())


def interquartile_mean(runs: np.ndarray) -> float:
    """The IQM of whole runs' scores. That of single tasks, which mostly score 0 or 1, would say little."""
    cut = len(runs) // 4
    return float(np.sort(runs)[cut : len(runs) - cut].mean())


def difference(first: np.ndarray, second: np.ndarray) -> float:
    """The first method's mean less the second's."""
    return float(first.mean() - second.mean())


def chance_of_improvement(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a run of the first method beats one of the second. A tie counts as half."""
    return float((np.sign((first[:, None] - second).round(12)) + 1).mean() / 2)


def estimate(
    statistic: Statistic, *scores: np.ndarray, paired: bool = False, clusters: Clusters = None
) -> Estimate:
    """One of the four statistics above. All arrays have the same tasks, and if `paired` the same seeds.

    NaN is no score. One seed shows no spread, so its interval is over tasks alone.
    """
    runs = [np.nanmean(array, 1) for array in scores]
    value = statistic(*runs)
    least, most = limits = limits_of(np.concatenate([array[~np.isnan(array)] for array in scores]))
    if len(scores) == 2:
        least, most = least - most, most - least
    below, above = np.hypot(
        _task_margins(scores, (least, most), clusters), _seed_margins(scores, limits, paired)
    )
    if statistic is chance_of_improvement:
        # The chance is as uncertain as the difference, and as a share of so few pairs of runs.
        low, high = share_interval(value, 3 / sum(1 / len(one) for one in runs))
        for first, second in (runs, list(map(_without_noise, scores))):
            low = min(low, statistic(first - below, second))
            high = max(high, statistic(first + above, second))
        return Estimate(value, low, high)
    # Trimming moves the centre by an amount that few seeds can't pin down, so both centres are allowed for.
    centres = (value, mean(runs[0])) if statistic is interquartile_mean else (value,)
    return Estimate(value, float(max(least, min(centres) - below)), float(min(most, max(centres) + above)))


def average_over_sets(sets: Sequence[np.ndarray]) -> Estimate:
    """The unweighted average of the means of one method's arrays, which share their seeds and no tasks."""
    runs = np.mean([np.nanmean(array, 1) for array in sets], 0)
    least, most = limits = limits_of(np.concatenate([array[~np.isnan(array)] for array in sets]))
    of_tasks = np.linalg.norm([_task_margins((array,), limits) for array in sets], axis=0) / len(sets)
    # A good seed is good on every set, so the seeds' margin is taken from each run's own average.
    noise = sum(map(_noise, sets)) / len(sets) ** 2
    of_seeds = np.sqrt((student_margins(runs, limits) ** 2 - ndtri(TAIL) ** 2 * noise).clip(0))
    (below, above), value = np.hypot(of_tasks, of_seeds), mean(runs)
    return Estimate(value, float(max(least, value - below)), float(min(most, value + above)))


def student_margins(runs: np.ndarray, limits: Interval | None = None) -> np.ndarray:
    """How far the true mean may lie below and above that of a few runs.

    This is Student's margin, but for the side that faces away from the nearer of the `limits`. Scores near
    a limit have a long tail, which few runs seldom show. So that side gets Johnson's correction, for the
    skew of a beta distribution with these moments, and is taken on the logit scale.
    """
    if len(runs) < 2:
        return np.zeros(2)
    t, spread, root = stdtrit(len(runs) - 1, 1 - TAIL), runs.std(ddof=1), len(runs) ** 0.5
    plain = np.full(2, t * spread / root)
    if limits is None:
        return plain
    span = limits[1] - limits[0]
    centre, spread = np.clip((runs.mean() - limits[0]) / span, 1e-12, 1 - 1e-12), spread / span
    slope = centre * (1 - centre)
    skew = 2 * (1 - 2 * centre) * spread / (slope + spread**2)
    steps = (np.array([-t, t]) + skew * (2 * t**2 + 1) / (6 * root)) * spread / root
    ends = expit(logit(centre) + steps / slope)
    return np.maximum(plain, span * (ends - centre) * [-1, 1])


def _task_margins(scores: tuple[np.ndarray, ...], limits: Interval, clusters: Clusters = None) -> np.ndarray:
    """The margins below and above a mean or a difference, if the seeds were fixed."""
    used = ~np.isnan(np.concatenate(scores)).all(0)
    centre, influence, leverage = 0.0, np.zeros(used.sum()), 1.0
    for sign, array in zip((1, -1), scores, strict=False):
        runs, counts = np.nanmean(array, 1, keepdims=True), (~np.isnan(array)).sum(1, keepdims=True)
        centre += sign * runs.mean()
        influence += sign * np.nan_to_num((array - runs) * used.sum() / counts).mean(0)[used]
        # Where a metric applies to few of the tasks, each of those weighs more.
        leverage = max(leverage, used.sum() / counts.mean())
    reach = ((limits[0] - centre) * leverage, (limits[1] - centre) * leverage)
    return np.abs(mean_interval(influence, reach, clusters and list(compress(clusters, used))))


def _seed_margins(scores: tuple[np.ndarray, ...], limits: Interval, paired: bool) -> np.ndarray:
    """What other seeds add, below and above. The tasks' margins hold the noise of single episodes already."""
    runs = [np.nanmean(array, 1) for array in scores]
    sides = [student_margins(one, limits)[::sign] for one, sign in zip(runs, (1, -1), strict=False)]
    squares, noise = np.square(sides).sum(0), sum(map(_noise, scores))
    if paired and (apart := sum(one.var() for one in runs)):
        # Pairing takes out the share of the variance that the two have in common.
        squares, noise = squares * (runs[0] - runs[1]).var() / apart, _noise(scores[0] - scores[1])
    return np.sqrt((squares - ndtri(TAIL) ** 2 * noise).clip(0))


def _without_noise(array: np.ndarray) -> np.ndarray:
    """The runs' scores, less as much spread as their few tasks could explain. That spread blurs any lead."""
    runs, seeds = np.nanmean(array, 1), len(array)
    if not runs.var():
        return runs
    explained = seeds * _noise(array) * chdtri(seeds - 1, TAIL) / (seeds - 1)
    return runs.mean() + (runs - runs.mean()) * max(0, 1 - explained / runs.var(ddof=1)) ** 0.5


def _noise(array: np.ndarray) -> float:
    """The part of the mean's variance that belongs to no seed and no task, from the tasks that all have."""
    whole = array[:, ~np.isnan(array).any(0)]
    seeds, tasks = whole.shape
    if min(seeds, tasks) < 2:
        return 0.0
    residuals = whole - whole.mean(0) - whole.mean(1, keepdims=True) + whole.mean()
    return float((residuals**2).sum() / ((seeds - 1) * (tasks - 1) * array.size))
