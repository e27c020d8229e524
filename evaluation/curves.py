"""Learning curves of RL, with bands, from `metrics.jsonl`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.evaluation.statistics import CONFIDENCE
from reflectgym.files import read_json_values

AXES = {"episodes": "episodes", "tokens": "sampled_tokens", "time": "seconds"}
MOST_POINTS = 120
WINDOW = 5  # steps

Log = list[dict[str, Any]]


@dataclass(frozen=True)
class Curve:
    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]


def rl_log(run: RunFolder) -> Log:
    """Its `seconds` are RL's own, since a warm start may have come from the cache."""
    path = run.path / "metrics.jsonl"
    lines = read_json_values(path) if path.exists() else []
    steps = [index for index, line in enumerate(lines) if line["phase"] == "rl"]
    start = lines[steps[0] - 1]["seconds"] if steps and steps[0] else 0
    return [{**lines[index], "seconds": lines[index]["seconds"] - start} for index in steps]


def curve(logs: Sequence[Log], metric: str, axis: str) -> Curve | None:
    """Several seeds give their mean, in its t interval. One gives a moving mean, in its steps' range."""
    series = [
        np.array([(line[AXES[axis]], line[metric]) for line in log if _has(line, metric)]) for log in logs
    ]
    if not all(map(len, series)):
        return None
    # No seed is drawn beyond where it was measured.
    start, end = max(one[0, 0] for one in series), min(one[-1, 0] for one in series)
    if start > end:
        return None
    x = np.linspace(start, end, min(MOST_POINTS, *map(len, series)))
    if len(series) == 1:
        (steps,) = series
        windows = [steps[max(0, i - WINDOW // 2) : i + WINDOW // 2 + 1, 1] for i in range(len(steps))]
        lines = [np.interp(x, steps[:, 0], [f(w) for w in windows]) for f in (np.mean, np.min, np.max)]
    else:
        values, count = np.array([np.interp(x, *one.T) for one in series]), len(series)
        margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * values.std(0, ddof=1) / count**0.5
        lines = [values.mean(0), values.mean(0) - margin, values.mean(0) + margin]
    return Curve(*(line.round(5).tolist() for line in (x, *lines)))


def _has(line: dict[str, Any], metric: str) -> bool:
    """A step whose gradient was not finite logs NaN."""
    return bool(np.isfinite(line.get(metric, np.nan)))
