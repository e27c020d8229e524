"""A stored run's results, with the intervals and the counts of errors that a new run would have."""

from collections.abc import Mapping
from typing import Any

from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.scores import score_episodes, step_limit_of
from reflectgym.evaluation.stages import stage_summaries
from reflectgym.evaluation.statistics import INTERVAL_METHOD, share_interval
from reflectgym.storage.run_folder import RunFolder


def current_results(run: RunFolder, results: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
    """Bootstrap intervals are worked out again from the episodes. The folder stays as it is."""
    results = results or run.results()
    if results.get("interval_method") == INTERVAL_METHOD:
        return results
    stages = list(results.get("stages", ()))
    files = {stage: run.path / f"episodes_{stage}.jsonl" for stage in stages[:-1]}
    files[stages[-1] if stages else ""] = run.path / "episodes.jsonl"
    if not all(path.exists() for path in files.values()):
        return _from_means(results)
    limit = step_limit_of(results["protocol"])
    played = {stage: read_episodes(path) for stage, path in files.items()}
    scores = {stage: score_episodes(episodes, (), limit) for stage, episodes in played.items()}
    found = {**results, **list(scores.values())[-1], "rewards": results["rewards"]}
    if stages:
        found["stages"] = stage_summaries(played, scores, results["protocol"]["metric"])
    return found


def _from_means(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A retriever's run keeps no episodes. Scores of 0 or 1 spread the most, so theirs is a safe interval."""
    counts = summary.get("counts", {})
    intervals = {
        name: list(share_interval(mean, counts.get(name, summary["n"])))
        for name, mean in summary["metrics"].items()
    }
    found = {key: value for key, value in summary.items() if key != "gain"} | {"intervals": intervals}
    if "stages" in summary:
        found["stages"] = {name: _from_means(stage) for name, stage in summary["stages"].items()}
    found["by"] = {
        tag: {value: _from_means(group) for value, group in groups.items()}
        for tag, groups in summary.get("by", {}).items()
    }
    return found
