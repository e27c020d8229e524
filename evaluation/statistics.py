"""Means and bootstrap intervals, as plain functions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """The percentile interval of the mean. The same values always give the same interval."""
    array = np.sort(np.asarray(values, dtype=float))
    generator = np.random.default_rng(0)
    means = [generator.choice(array, len(array)).mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def summarise(rows: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    """`n`, `metrics` and `intervals` over one row of scores a task. A row omits what does not apply."""
    rows = list(rows)
    columns = to_columns(rows)
    return {
        "n": len(rows),
        "metrics": {name: float(np.mean(values)) for name, values in columns.items()},
        "intervals": {name: list(bootstrap_interval(values)) for name, values in columns.items()},
    }


def to_columns(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns
