"""Evaluating a policy after each stage of its training, on the same held-out tasks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import cast

from reflectgym.episode import Episode
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.evaluator import Evaluation, Evaluator
from reflectgym.evaluation.scores import paired_gain
from reflectgym.policies import Policy
from reflectgym.storage.results import Protocol, Results, Summary
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker

# Each stage's step on the `eval` axis, and its name. A step means the same stage in every stored run.
STAGES: dict[str, tuple[float, str]] = {
    "untrained": (0, "untrained"),
    "start": (0, "start"),  # the policy of the run that a training starts from
    "warm_start": (1, "warm start"),
    "fine_tuned": (1, "fine-tuned"),
    "correction": (1.5, "correction"),
    "rl": (2, "RL"),
}
_KEPT = (
    "n",
    "errors",
    "metrics",
    "intervals",
    "counts",
    "planning_rounds",
    "by",
    "average",
    "verdicts_judged",
    "verdicts_by_position",
    "verdict_chance",
    "review",
)


class StageEvaluations:
    """Evaluates each stage of a training run, and collects the scores."""

    def __init__(self, evaluator: Evaluator, tracker: Tracker, seed: int) -> None:
        self.evaluator, self.tracker, self.seed = evaluator, tracker, seed
        self._done: dict[str, Evaluation] = {}

    def evaluate(self, stage: str, policy: Policy, last: bool = False) -> None:
        """Score the policy after one of `STAGES`. The `last` stage's episodes go to `episodes.jsonl`."""
        step, label = STAGES[stage]
        self._done[stage] = done = self.evaluator.evaluate(
            policy, self.seed, f"Evaluating ({label})", self.tracker.saves, f"eval_{stage}"
        )
        done.save(self.tracker, step, "episodes" if last else f"episodes_{stage}")

    def take_over(self, stage: str, run: RunFolder, scores: Summary) -> None:
        """Take a stage's scores and episodes from before the run was extended."""
        episodes = read_episodes(run.path / f"episodes_{stage}.jsonl")
        self._done[stage] = Evaluation(episodes, cast(Results, scores), [])

    def results(self) -> Results:
        """The results of the last stage, with every stage's scores under `stages`."""
        played = {stage: done.episodes for stage, done in self._done.items()}
        scores = {stage: done.results for stage, done in self._done.items()}
        return {
            **list(scores.values())[-1],
            "stages": stage_summaries(played, scores, self.evaluator.env.metric),
        }


def stage_summaries(
    played: Mapping[str, Sequence[Episode]], scores: Mapping[str, Summary], metric: str
) -> dict[str, Summary]:
    """Each stage's scores, with its gain over the stage before it."""
    stages = {stage: _kept(summary) for stage, summary in scores.items()}
    for before, after in pairwise(played):
        stages[after]["gain"] = paired_gain(played[before], played[after], metric)
    return stages


def was_corrected(protocol: Protocol) -> bool:
    """Whether the weights that were scored had been through on-policy correction."""
    training = protocol.get("training")
    return bool(training and training.get("correction")) and protocol.get("checkpoint") != "warm_start"


def _kept(summary: Mapping[str, object]) -> Summary:
    return cast(Summary, {key: summary[key] for key in _KEPT if key in summary})
