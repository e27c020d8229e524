"""A stored run's results, measured as a new run's would be."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, cast

from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.scores import score_episodes, step_limit_of
from reflectgym.evaluation.stages import stage_summaries
from reflectgym.evaluation.statistics import INTERVAL_METHOD, share_interval
from reflectgym.evaluation.verdicts import VERDICT_ACCURACY
from reflectgym.storage.results import Results
from reflectgym.storage.run_folder import RunFolder


def current_results(run: RunFolder, results: Results | None = None) -> Results:
    """A run's results, with what an older release measured otherwise worked out again, or else dropped.

    The folder is not changed.
    """
    results = results or run.results()
    has_intervals = results.get("interval_method") == INTERVAL_METHOD
    if has_intervals and not any(map(_pools_positions, _summaries(results))):
        return results
    stages = list(results.get("stages", ()))
    files = {stage: run.path / f"episodes_{stage}.jsonl" for stage in stages[:-1]}
    files[stages[-1] if stages else ""] = run.path / "episodes.jsonl"
    if not all(path.exists() for path in files.values()):
        kept = _without_pooled_accuracy(results)
        return cast(Results, kept if has_intervals else _from_means(kept))
    limit = step_limit_of(results["protocol"])
    played = {stage: read_episodes(path) for stage, path in files.items()}
    scores = {stage: score_episodes(episodes, (), limit) for stage, episodes in played.items()}
    found = cast(Results, {**results, **list(scores.values())[-1], "rewards": results["rewards"]})
    if stages:
        found["stages"] = stage_summaries(played, scores, results["protocol"]["metric"])
    return found


def _summaries(summary: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A summary, and those of its stages and its groups."""
    yield summary
    for parts in (summary.get("stages", {}), *summary.get("by", {}).values()):
        for part in parts.values():
            yield from _summaries(part)


def _pools_positions(summary: Mapping[str, Any]) -> bool:
    """An accuracy with no chance level is of all positions at once, which is another metric."""
    return VERDICT_ACCURACY in summary["metrics"] and "verdict_chance" not in summary


def _without_pooled_accuracy(results: Mapping[str, Any]) -> Mapping[str, Any]:
    found = deepcopy(results)
    for summary in filter(_pools_positions, _summaries(found)):
        for key in ("metrics", "intervals", "counts"):
            summary.get(key, {}).pop(VERDICT_ACCURACY, None)
    return found


def _from_means(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Intervals for a run with no episodes. Those of scores of 0 or 1 are the widest, and so are safe."""
    counts = summary.get("counts", {})
    intervals = {
        name: list(share_interval(mean, counts.get(name, summary["n"])))
        for name, mean in summary["metrics"].items()
    }
    found = {key: value for key, value in summary.items() if key != "gain"}
    found |= {"intervals": intervals, "interval_method": INTERVAL_METHOD}
    if "stages" in summary:
        found["stages"] = {name: _from_means(stage) for name, stage in summary["stages"].items()}
    found["by"] = {
        tag: {value: _from_means(group) for value, group in groups.items()}
        for tag, groups in summary.get("by", {}).items()
    }
    return found
