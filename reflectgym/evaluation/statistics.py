"""Means over tasks and their intervals. `benchmarks/interval_coverage.py` checks the coverage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from reflectgym.storage.results import Summary

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
INTERVAL_METHOD = "clopper_pearson"  # Results that don't name it hold percentile bootstraps.

Interval = tuple[float, float]
Values = Sequence[float] | np.ndarray
Clusters = Sequence[str | None] | None
"""For each task, the name that it shares with its variants, if it has any."""


def summarise(rows: Iterable[Mapping[str, float]], clusters: Clusters = None) -> Summary:
    """Means and intervals over one row of scores a task. A row omits what does not apply: see `counts`."""
    rows = list(rows)
    columns = to_columns(rows)

    def interval(name: str) -> list[float]:
        own = clusters and [cluster for cluster, row in zip(clusters, rows, strict=True) if name in row]
        return list(mean_interval(columns[name], clusters=own))

    return {
        "n": len(rows),
        "metrics": {name: float(np.mean(values)) for name, values in columns.items()},
        "intervals": {name: interval(name) for name in columns},
        "interval_method": INTERVAL_METHOD,
        "counts": {name: len(values) for name, values in columns.items()},
    }


def to_columns(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """The values of each name, from the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def share_interval(share: float, count: float) -> Interval:
    """Clopper and Pearson's interval, for a count that need not be whole."""
    hits, misses = share * count, (1 - share) * count
    low = betaincinv(hits, misses + 1, TAIL) if hits > 0 else 0
    high = betaincinv(hits + 1, misses, 1 - TAIL) if misses > 0 else 1
    return float(low), float(high)


def summed_by_cluster(rows: np.ndarray, clusters: Clusters) -> np.ndarray:
    """Add up the rows of each cluster. A row with none stays as it is."""
    if not clusters or not any(clusters):
        return rows
    places: dict[str | int, int] = {}
    indexes = [places.setdefault(name or row, len(places)) for row, name in enumerate(clusters)]
    sums = np.zeros((len(places), *rows.shape[1:]), rows.dtype)
    np.add.at(sums, indexes, rows)
    return sums


def mean_interval(values: Values, limits: Interval | None = None, clusters: Clusters = None) -> Interval:
    """The interval of a mean, which allows for one more value at either of the `limits`.

    This is Gaffke's bound. For values of 0 and 1 it is exactly Clopper and Pearson's, and it is narrower
    for values that spread less. The same values, in any order, give the same interval.
    A cluster is one value: its mean, moved out from the overall mean in proportion to its size.
    """
    array = np.asarray(values, dtype=float)
    least, most = limits or limits_of(array)
    if len(deviations := summed_by_cluster(array - array.mean(), clusters)) < len(array):
        array = array.mean() + deviations * len(deviations) / len(array)
    array = np.sort(array)
    low, high = _quantile(np.append(array, least), TAIL), _quantile(np.append(array, most), 1 - TAIL)
    return max(low, least), min(high, most)


def average_interval(means: Values, intervals: Sequence[Sequence[float]]) -> Interval:
    """The interval of the unweighted average of independent means. Their margins add as errors do."""
    margins = np.asarray(intervals) - np.asarray(means)[:, None]
    below, above = np.linalg.norm(margins, axis=0) / len(means)
    return float(np.mean(means) - below), float(np.mean(means) + above)


def limits_of(values: Values) -> Interval:
    """The range that values may take: 0 to 1 for scores.

    Values with no known range, such as counts, are allowed to go as far again as they have gone.
    """
    least, most = float(np.min(values)), float(np.max(values))
    if least >= 0 and most <= 1:
        return 0.0, 1.0
    reach = max(most - least, abs(least), abs(most))
    return 0.0 if least >= 0 else least - reach, most + reach


def change_interval(before: Values, after: Values, clusters: Clusters = None) -> Interval:
    """The interval of the mean change over the same tasks."""
    least, most = limits_of(np.concatenate([before, after]))
    return mean_interval(np.subtract(after, before), (least - most, most - least), clusters)


@dataclass(frozen=True)
class BalancedAccuracy:
    """A balanced accuracy, what guessing would score, and how many episodes it rests on."""

    value: float
    interval: Interval
    chance: float
    episodes: int


def balanced_accuracy(
    judged: np.ndarray, right: np.ndarray, strata: Sequence[str] | np.ndarray
) -> BalancedAccuracy | None:
    """The mean recall within each stratum, averaged over the strata by their numbers of verdicts.

    A stratum in which one class occurs is left out. An episode's verdicts may stand or fall together.

    Args:
        judged: The counts of verdicts, by [episode, column]. A column is one class in one stratum.
        right: How many of those were right.
        strata: The stratum of each column.

    Returns:
        The accuracy, or None if no stratum is left.
    """
    totals = judged.sum(0)
    together = (np.array(strata)[:, None] == np.array(strata)) & (totals > 0)
    classes = together.sum(1)
    used = (totals > 0) & (classes > 1)
    if not used.any():
        return None
    weights = (together @ totals)[used] / classes[used] / totals[used].sum()
    episodes = judged[:, used].any(1)
    judged, right = judged[episodes][:, used], right[episodes][:, used]
    value = float(np.average(right.sum(0) / totals[used], weights=weights))
    below, above = _recall_margins(judged, right, weights)
    # Those margins are too narrow where many classes have a verdict or two, and take the weights as known.
    # So the interval also holds that of a share of the effective number of episodes, which is Kish's.
    low, high = share_interval(value, 1 / np.square(judged @ (weights / totals[used])).sum())
    interval = max(0.0, min(low, float(value - below))), min(1.0, max(high, float(value + above)))
    return BalancedAccuracy(
        value, interval, float(np.average(1 / classes[used], weights=weights)), len(judged)
    )


def _recall_margins(judged: np.ndarray, right: np.ndarray, weights: np.ndarray) -> list[float]:
    """How far a weighted mean of the columns' recalls may lie below and above its estimate."""
    totals, sizes = judged.sum(0), (judged > 0).sum(0)
    recalls = right.sum(0) / totals
    residuals = (right - recalls * judged) / totals
    bounds = [
        mean_interval(recall + size * column[counts > 0], (0, 1))
        for recall, size, column, counts in zip(recalls, sizes, residuals.T, judged.T, strict=True)
    ]
    # The recalls' margins add up as their errors do. Few episodes can't show that errors cancel.
    together = _correlations(residuals.T).clip(0)
    return [np.sqrt(side @ together @ side) for side in weights * abs(np.array(bounds).T - recalls)]


def _correlations(rows: np.ndarray) -> np.ndarray:
    """The correlations between rows. A constant row is taken as uncorrelated."""
    centred = rows - rows.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    units = centred / np.where(lengths > 1e-12, lengths, np.inf)
    found = units @ units.T
    np.fill_diagonal(found, 1)
    return found


def _quantile(values: np.ndarray, level: float) -> float:
    """A quantile of the mean under uniformly random weights, from the beta with its range and moments."""
    least, span = values.min(), np.ptp(values)
    if span < 1e-12:
        return float(values[-1])
    scaled = (values - least) / span
    centre = scaled.mean()
    size = centre * (1 - centre) / scaled.var() * (len(values) + 1) - 1
    return float(least + span * betaincinv(centre * size, (1 - centre) * size, level))
