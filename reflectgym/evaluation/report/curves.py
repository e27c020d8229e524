"""Learning curves of RL, with bands, from `metrics.jsonl`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectgym.evaluation.seeds import student_margins
from reflectgym.evaluation.statistics import Interval, share_interval
from reflectgym.io.files import read_json_values
from reflectgym.storage.run_folder import RunFolder

AXES = {"episodes": "episodes", "tokens": "sampled_tokens", "time": "seconds"}
MOST_POINTS = 120
WINDOW = 5  # steps
_SIGNED = ("loss", "return", "reward/")
_SHARES = ("clip_ratio", "zero_advantage_groups")

Log = list[dict[str, Any]]


@dataclass(frozen=True)
class Curve:
    """The points of a learning curve, and the edges of its band."""

    x: list[float]
    y: list[float]
    low: list[float]
    high: list[float]


def rl_log(run: RunFolder) -> Log:
    """A run's logged RL steps. Their `seconds` count from RL's start, as a warm start may be cached."""
    path = run.path / "metrics.jsonl"
    lines = read_json_values(path) if path.exists() else []
    steps = [index for index, line in enumerate(lines) if line["phase"] == "rl"]
    start = lines[steps[0] - 1]["seconds"] if steps and steps[0] else 0
    group = {"group_size": run.config().get("train", {}).get("group_size", 1)}
    return [{**lines[index], "seconds": lines[index]["seconds"] - start, **group} for index in steps]


def curve(logs: Sequence[Log], metric: str, axis: str, of_episodes: bool = True) -> Curve | None:
    """The mean over seeds, or for one seed over neighbouring steps, in its 95% interval.

    A metric `of_episodes` is a mean of their scores. Any other, such as the loss, is one number a step.
    """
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
    values = np.concatenate([one[:, 1] for one in series])
    is_share = of_episodes and values.min() >= 0 and values.max() <= 1
    # The episodes of one group share their task, so they count as one.
    tasks = min(log[0]["episodes"] / log[0]["step"] / log[0].get("group_size", 1) for log in logs)

    def points(samples: Iterable[np.ndarray]) -> np.ndarray:
        return np.array([(one.mean(), *band(one, tasks if is_share else None)) for one in samples]).T

    if len(series) == 1:
        windows = (values[max(0, i - WINDOW // 2) : i + WINDOW // 2 + 1] for i in range(len(values)))
        lines = np.array([np.interp(x, series[0][:, 0], line) for line in points(windows)])
    else:
        lines = points(np.array([np.interp(x, *one.T) for one in series]).T)
    least = 0 if values.min() >= 0 and not metric.startswith(_SIGNED) else -np.inf
    lines = lines.clip(least, 1 if is_share or metric in _SHARES else np.inf)
    return Curve(*(line.round(5).tolist() for line in (x, *lines)))


def band(values: np.ndarray, tasks: float | None) -> Interval:
    """Student's interval. Means of scores on so many `tasks` each are never surer than their count allows."""
    centre = float(values.mean())
    below, above = student_margins(values, (0, 1) if tasks else None)
    if not tasks:
        return centre - below, centre + above
    low, high = share_interval(centre, tasks * len(values))
    return max(0.0, min(low, centre - below)), min(1.0, max(high, centre + above))


def _has(line: dict[str, Any], metric: str) -> bool:
    """Whether the metric is there and finite. A step whose gradient was not finite logs NaN."""
    return bool(np.isfinite(line.get(metric, np.nan)))
