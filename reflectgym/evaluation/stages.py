"""Evaluating a policy after each stage of its training, on the same held-out tasks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from reflectgym.episode import Episode
from reflectgym.evaluation.evaluator import Evaluation, Evaluator
from reflectgym.evaluation.scores import paired_gain
from reflectgym.policies import Policy
from reflectgym.storage.tracking import Tracker

# Each stage's step on the `eval` axis, and its name.
STAGES = {
    "untrained": (0, "untrained"),
    "warm_start": (1, "warm start"),
    "fine_tuned": (1, "fine-tuned"),
    "rl": (2, "RL"),
}
_KEPT = ("n", "errors", "metrics", "intervals", "counts", "planning_rounds", "by")


class StageEvaluations:
    def __init__(self, evaluator: Evaluator, tracker: Tracker, seed: int) -> None:
        self.evaluator, self.tracker, self.seed = evaluator, tracker, seed
        self._done: dict[str, Evaluation] = {}

    def evaluate(self, stage: str, policy: Policy, last: bool = False) -> None:
        step, label = STAGES[stage]
        self._done[stage] = done = self.evaluator.evaluate(
            policy, self.seed, f"Evaluating ({label})", self.tracker.saves, f"eval_{stage}"
        )
        done.save(self.tracker, step, "episodes" if last else f"episodes_{stage}")

    def results(self) -> dict[str, Any]:
        """Those of the last stage, with those of every stage under `stages`."""
        played = {stage: done.episodes for stage, done in self._done.items()}
        scores = {stage: done.results for stage, done in self._done.items()}
        return {
            **list(scores.values())[-1],
            "stages": stage_summaries(played, scores, self.evaluator.env.metric),
        }


def stage_summaries(
    played: Mapping[str, Sequence[Episode]], scores: Mapping[str, Mapping[str, Any]], metric: str
) -> dict[str, Any]:
    """Each stage's scores, with its gain over the stage before it."""
    stages = {stage: {key: results[key] for key in _KEPT} for stage, results in scores.items()}
    for before, after in pairwise(played):
        stages[after]["gain"] = paired_gain(played[before], played[after], metric)
    return stages
