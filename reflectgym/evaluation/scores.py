"""From episodes to the numbers in `results.json`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from reflectgym.envs.qa.sets import SET, in_order
from reflectgym.episode import Due, Episode, Status
from reflectgym.errors import ReflectGymError
from reflectgym.evaluation.reviews import review_scores
from reflectgym.evaluation.statistics import (
    average_interval,
    change_interval,
    mean_interval,
    summarise,
    to_columns,
)
from reflectgym.evaluation.verdicts import add_verdict_scores
from reflectgym.storage.results import Average, Gain, Protocol, Scores, Summary

# A run with a larger share of failed episodes has no score: it is unfinished.
MAX_ERROR_SHARE = 0.02


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes that have no error. It is itself an error if there are none."""
    sound = [episode for episode in episodes if episode.error is None]
    if not sound:
        raise ReflectGymError(f"All {len(episodes)} episodes failed. The first error: {episodes[0].error}")
    return sound


def has_too_many_errors(results: Summary) -> bool:
    """Whether so many episodes failed that the rest can't stand for the tasks."""
    return are_too_many(results.get("errors", 0), task_count(results))


def are_too_many(errors: int, played: int) -> bool:
    """Whether this many failures among the episodes that were played leave no score."""
    return errors > MAX_ERROR_SHARE * played


def task_count(summary: Summary) -> int:
    """How many tasks were played, including those whose episodes failed."""
    return summary["n"] + summary.get("errors", 0)


def step_limit_of(protocol: Protocol) -> int:
    """The most steps that an episode may take, in any part of a mixture."""
    return max(part.get("max_steps", 0) for part in (protocol, *protocol.get("parts", {}).values()))


def score_episodes(episodes: Sequence[Episode], reward_names: Sequence[str], step_limit: int = 0) -> Scores:
    """Score episodes, overall and by each tag of their tasks. Those that failed are counted and left out.

    Args:
        episodes: One for each task.
        reward_names: The rewards whose parts of the return are reported.
        step_limit: The most steps of an episode, which the interval of the planning rounds allows for.
    """
    sound = scored(episodes)
    groups: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        for tag, value in episode.task.tags.items():
            groups[tag][value].append(episode)
    parts = reward_parts(sound)
    scores: Scores = {
        **cast(Scores, _summary(episodes, step_limit)),
        "tool_timeouts": sum(r.status == Status.TIMEOUT and not r.fault for e in sound for r in e.results),
        "tool_crashes": sum(r.status == Status.CRASHED for e in sound for r in e.results),
        "faults_injected": sum(bool(r.fault) for e in sound for r in e.results),
        "stops": dict(Counter(str(episode.stop) for episode in sound)),
        "mean_steps": float(np.mean([len(episode.steps) for episode in sound])),
        "mean_return": float(np.mean([episode.total_reward for episode in sound])),
        "rewards": {name: parts.get(name) for name in reward_names},
        "by": {
            tag: {value: _summary(members, step_limit) for value, members in sorted(values.items())}
            for tag, values in groups.items()
        },
    }
    if review := review_scores(sound):
        scores["review"] = review
    if len(sets := scores["by"].get(SET, {})) > 1:
        scores["average"] = _average(sets)
    return scores


def _average(sets: Mapping[str, Summary]) -> Average:
    parts = list(sets.values())
    shared = [name for name in parts[0]["metrics"] if all(name in part["metrics"] for part in parts)]
    means = {name: [part["metrics"][name] for part in parts] for name in shared}
    return {
        "sets": in_order(sets),
        "metrics": {name: float(np.mean(values)) for name, values in means.items()},
        "intervals": {
            name: list(average_interval(values, [part["intervals"][name] for part in parts]))
            for name, values in means.items()
        },
    }


def best_of(metric: str, attempts: int) -> str:
    """The name of a metric's best value over several attempts."""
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


def paired_gain(before: Sequence[Episode], after: Sequence[Episode], metric: str) -> Gain:
    """The mean change in a metric, with its interval, over the `n` tasks that failed neither time."""
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if not (old.error or new.error)]
    if not pairs:
        raise ReflectGymError("Every task failed in one stage or the other, so there is no gain to give.")
    earlier, later = np.array([[episode.metrics[metric] for episode in pair] for pair in pairs]).T
    return {
        "metric": metric,
        "mean": float(np.mean(later - earlier)),
        "interval": list(change_interval(earlier, later, [new.task.cluster for _, new in pairs])),
        "n": len(pairs),
        "errors": len(before) - len(pairs),
    }


def _summary(played: Sequence[Episode], step_limit: int) -> Summary:
    episodes = [episode for episode in played if episode.error is None]
    clusters = [episode.task.cluster for episode in episodes]
    summary = summarise((episode.metrics for episode in episodes), clusters)
    summary["errors"] = len(played) - len(episodes)
    if rounds := [sum(step.due != Due.REVIEW for step in episode.steps) for episode in episodes]:
        bounds = mean_interval(rounds, (0, max(step_limit, *rounds)) if step_limit else None, clusters)
        summary["planning_rounds"] = {"mean": float(np.mean(rounds)), "interval": list(bounds)}
    add_verdict_scores(summary, episodes)
    return summary
