"""A stored run's results, with the intervals and the counts of errors that a new run would have."""

from collections.abc import Mapping
from typing import Any, cast

from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.scores import score_episodes, step_limit_of
from reflectgym.evaluation.stages import stage_summaries
from reflectgym.evaluation.statistics import INTERVAL_METHOD, share_interval
from reflectgym.storage.results import Results
from reflectgym.storage.run_folder import RunFolder


def current_results(run: RunFolder, results: Results | None = None) -> Results:
    """A run's results, with any older bootstrap intervals worked out again. The folder is not changed."""
    results = results or run.results()
    if results.get("interval_method") == INTERVAL_METHOD:
        return results
    stages = list(results.get("stages", ()))
    files = {stage: run.path / f"episodes_{stage}.jsonl" for stage in stages[:-1]}
    files[stages[-1] if stages else ""] = run.path / "episodes.jsonl"
    if not all(path.exists() for path in files.values()):
        return cast(Results, _from_means(results))
    limit = step_limit_of(results["protocol"])
    played = {stage: read_episodes(path) for stage, path in files.items()}
    scores = {stage: score_episodes(episodes, (), limit) for stage, episodes in played.items()}
    found = cast(Results, {**results, **list(scores.values())[-1], "rewards": results["rewards"]})
    if stages:
        found["stages"] = stage_summaries(played, scores, results["protocol"]["metric"])
    return found


def _from_means(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Intervals for a run with no episodes. Those of scores of 0 or 1 are the widest, and so are safe."""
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
