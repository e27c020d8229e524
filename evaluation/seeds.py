"""Statistics over a seeds-by-tasks array of scores from 0 to 1. Intervals resample seeds and tasks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from reflectgym.evaluation.statistics import CONFIDENCE, RESAMPLES, percentiles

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
    """All arrays have the same tasks, drawn jointly. If `paired`, so are their seeds. NaN is no score."""
    generator, tasks, values = np.random.default_rng(0), scores[0].shape[1], []
    tables = [(np.nan_to_num(array), (~np.isnan(array)).astype(float)) for array in scores]
    stretches = [_stretch(len(array)) for array in scores]
    for _ in range(RESAMPLES):
        weights = np.bincount(generator.integers(tasks, size=tasks), minlength=tasks).astype(float)
        seeds = [generator.integers(len(array), size=len(array)) for array in scores]
        if not all((present @ weights).all() for _, present in tables):
            continue
        drawn = []
        for index, (table, present) in enumerate(tables):
            runs = table @ weights / (present @ weights)
            picked = runs[seeds[0 if paired else index]]
            drawn.append(picked + (stretches[index] - 1) * (picked.mean() - runs.mean()))
        values.append(statistic(*drawn))
    low, high = np.clip(percentiles(values), -1 if statistic is difference else 0, 1).tolist()
    return Estimate(statistic(*(np.nanmean(array, 1) for array in scores)), low, high)


def _stretch(seeds: int) -> float:
    """Resampled, the mean of a few seeds varies too little. This takes it to the width of Student's t."""
    level = (1 + CONFIDENCE) / 2
    return float(stdtrit(seeds - 1, level) / ndtri(level) * (seeds / (seeds - 1)) ** 0.5) if seeds > 1 else 1
