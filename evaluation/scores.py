"""From episodes to the numbers in `results.json`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from reflectgym.envs.measures import judged_verdicts
from reflectgym.episode import Due, Episode, Status
from reflectgym.errors import ReflectGymError
from reflectgym.evaluation.statistics import bootstrap_interval, resampled_interval, summarise, to_columns

# A run with a larger share of failed episodes has no score: it is unfinished.
MAX_ERROR_SHARE = 0.02


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes that have no error. It is itself an error if there are none."""
    sound = [episode for episode in episodes if episode.error is None]
    if not sound:
        raise ReflectGymError(f"All {len(episodes)} episodes failed. The first error: {episodes[0].error}")
    return sound


def score_episodes(episodes: Sequence[Episode], reward_names: Sequence[str]) -> dict[str, Any]:
    sound = scored(episodes)
    groups: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in sound:
        for tag, value in episode.task.tags.items():
            groups[tag][value].append(episode)
    parts = reward_parts(sound)
    return {
        **_summary(sound),
        "errors": len(episodes) - len(sound),
        "tool_timeouts": sum(r.status == Status.TIMEOUT and not r.fault for e in sound for r in e.results),
        "tool_crashes": sum(r.status == Status.CRASHED for e in sound for r in e.results),
        "faults_injected": sum(bool(r.fault) for e in sound for r in e.results),
        "stops": dict(Counter(str(episode.stop) for episode in sound)),
        "mean_steps": float(np.mean([len(episode.steps) for episode in sound])),
        "mean_return": float(np.mean([episode.total_reward for episode in sound])),
        "rewards": {name: parts.get(name) for name in reward_names},
        "by": {
            tag: {value: _summary(members) for value, members in sorted(values.items())}
            for tag, values in groups.items()
        },
    }


def best_of(metric: str, attempts: int) -> str:
    return f"pass@{attempts}" if metric == "success" else f"{metric}_best_of_{attempts}"


def add_best_of(attempts: Sequence[Episode]) -> None:
    """Give one task's first attempt the best scores of all. With a failed attempt there are none."""
    first = attempts[0]
    if not any(attempt.error for attempt in attempts):
        for metric in ("success", first.metric):
            first.metrics[best_of(metric, len(attempts))] = max(one.metrics[metric] for one in attempts)


def reward_parts(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each module's mean weighted part of the return. One that applied to no episode is left out."""
    totals = to_columns(step.rewards for episode in episodes for step in episode.steps)
    return {name: sum(values) / len(episodes) for name, values in totals.items()}


def paired_gain(before: Sequence[Episode], after: Sequence[Episode], metric: str) -> dict[str, Any]:
    """The mean change in a metric over the same tasks, with its interval."""
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if not (old.error or new.error)]
    changes = [new.metrics[metric] - old.metrics[metric] for old, new in pairs]
    return {"metric": metric, "mean": float(np.mean(changes)), "interval": list(bootstrap_interval(changes))}


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    summary = summarise(episode.metrics for episode in episodes)
    rounds = [sum(step.due != Due.REVIEW for step in episode.steps) for episode in episodes]
    summary["planning_rounds"] = {
        "mean": float(np.mean(rounds)),
        "interval": list(bootstrap_interval(rounds)),
    }
    judged = [Counter(judged_verdicts(episode)) for episode in episodes]
    truths = sorted({truth for counts in judged for truth, _ in counts})
    if truths:
        table = np.array([[[c[truth, False], c[truth, True]] for truth in truths] for c in judged if c])
        summary["verdicts_judged"] = dict(zip(truths, table.sum((0, 2)).tolist(), strict=True))
        summary["counts"]["verdict_balanced_accuracy"] = len(table)
        summary["metrics"]["verdict_balanced_accuracy"] = _balanced_accuracy(table)
        summary["intervals"]["verdict_balanced_accuracy"] = list(
            resampled_interval(table, _balanced_accuracy)
        )
    return summary


def _balanced_accuracy(table: np.ndarray) -> float:
    """The mean recall of the true verdicts that occur. `table` counts [episode, truth, was it said]."""
    counts = table.sum(0)
    occurring = counts[counts.sum(1) > 0]
    return float((occurring[:, 1] / occurring.sum(1)).mean())
