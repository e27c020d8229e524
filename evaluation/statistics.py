"""Means and bootstrap intervals, as plain functions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95
_BLOCK = 100  # resamples drawn at once, which bounds the memory


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The percentile interval of the mean. The same values, in any order, give the same interval."""
    array = np.sort(np.asarray(values, dtype=float))
    return percentiles(np.concatenate([array[picks].mean(1) for picks in _resamples(len(array))]))


def resampled_interval(rows: np.ndarray, statistic: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """The percentile interval of any statistic, over resampled rows."""
    return percentiles([statistic(rows[picks]) for block in _resamples(len(rows)) for picks in block])


def summarise(rows: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    """Means and intervals over one row of scores a task. A row omits what does not apply: see `counts`."""
    rows = list(rows)
    columns = to_columns(rows)
    return {
        "n": len(rows),
        "metrics": {name: float(np.mean(values)) for name, values in columns.items()},
        "intervals": {name: list(bootstrap_interval(values)) for name, values in columns.items()},
        "counts": {name: len(values) for name, values in columns.items()},
    }


def to_columns(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def _resamples(size: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    for _ in range(RESAMPLES // _BLOCK):
        yield generator.integers(size, size=(_BLOCK, size))


def percentiles(estimates: Sequence[float] | np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(estimates, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
