"""What groups of runs show: each method's score, and its difference from one of them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation import seeds
from reflectgym.evaluation.compare.groups import (
    KIND,
    ComparedRun,
    check_protocols,
    default_baseline,
    group_runs,
)
from reflectgym.evaluation.compare.tables import Comparison, Method
from reflectgym.evaluation.protocols import unchecked_inputs
from reflectgym.evaluation.scores import MAX_ERROR_SHARE, are_too_many
from reflectgym.evaluation.seeds import estimate
from reflectgym.io.files import read_json_values
from reflectgym.progress import warn

FEWEST_SEEDS = 3  # With fewer, no verdict is given.
ENOUGH_SEEDS = 5
LOWER_IS_BETTER = ("wasted_call_rate", "repeated_call_rate", "retrieval_miss", "policy_error")
_FINAL, _WARM = "episodes.jsonl", "episodes_warm_start.jsonl"


def compare(
    runs: Sequence[ComparedRun],
    metric: str | None = None,
    against: str | None = None,
    allow: Collection[str] = (),
) -> Comparison:
    """Rank the methods among runs that `find_runs` found. The arguments are those of `reflectgym.compare`."""
    left_out = [f"{run.folder.path.name} ({run.flaw})" for run in runs if run.flaw]
    if left_out:
        warn(f"These runs are left out: {', '.join(f'{r.folder.path} ({r.flaw})' for r in runs if r.flaw)}")
    if not (runs := [run for run in runs if not run.flaw]):
        raise InputError(f"No run has a score to compare: {', '.join(left_out)}. Evaluate them again.")
    differing, groups = check_protocols(runs, allow), group_runs(runs)
    protocol = runs[0].results["protocol"]
    metric = metric or protocol["metric"]
    baseline = default_baseline(groups)
    if against and (against in groups or against != groups[baseline][0].settings[KIND]):
        check_choice("against", baseline := against, groups)
    scores = _Scores(runs, metric)
    methods = [_method(label, members, groups[baseline], scores) for label, members in groups.items()]
    notes = [
        f"{metric} on {len(scores.tasks)} tasks of {protocol['env']}, split {protocol['split']}. "
        "Brackets are 95% intervals over seeds and tasks. n and the errors count episodes, over all seeds.",
        *_cautions(groups, differing),
        *scores.omissions(),
    ]
    if left_out:
        notes.append(f"These runs are left out, which may bias the rest: {', '.join(left_out)}.")
    if scores.sign < 0:
        notes.append("Lower is better.")
    ranked = sorted(methods, key=lambda method: -scores.sign * method.mean.value)
    return Comparison(metric, baseline, ranked, notes, len(scores.tasks), left_out)


class _Scores:
    """Each run's score on each task. It is NaN where the metric doesn't apply, or its own episode failed."""

    def __init__(self, runs: Sequence[ComparedRun], metric: str) -> None:
        self.sign = -1 if metric in LOWER_IS_BETTER else 1
        self._metric, self._runs = metric, runs
        self._by_file: dict[Path, dict[str, dict[str, float]]] = {}
        self._failed: dict[Path, set[str]] = {}
        for path in (run.folder.path / name for run in runs for name in (_FINAL, _WARM)):
            rows = read_json_values(path) if path.exists() else []
            self._by_file[path] = {row["task_id"]: {} if row["error"] else row["metrics"] for row in rows}
            self._failed[path] = {row["task_id"] for row in rows if row["error"]}
        played = [set(self._by_file[run.folder.path / _FINAL]) for run in runs]
        self.tasks = sorted(set.intersection(*played))
        self._unshared = len(set.union(*played)) - len(self.tasks)
        if not self.tasks:
            raise InputError("The runs played no task in common. Evaluate them on the same data and split.")
        if lacking := next((run for run in runs if not self.has(run, _FINAL)), None):
            episodes = self._by_file[lacking.folder.path / _FINAL].values()
            known = ", ".join(dict.fromkeys(name for metrics in episodes for name in metrics))
            raise InputError(
                f"No episode of {lacking.folder.path} has a {metric}. Choose metric= from: {known}."
            )

    def has(self, run: ComparedRun, name: str) -> bool:
        return not np.isnan(self.of([run], name)).all()

    def errors(self, runs: Sequence[ComparedRun], name: str = _FINAL) -> int:
        return sum(len(self._failed[run.folder.path / name].intersection(self.tasks)) for run in runs)

    def has_warm_start(self, run: ComparedRun) -> bool:
        errors = self.errors([run], _WARM)
        return self.has(run, _WARM) and not are_too_many(errors, len(self.tasks))

    def omissions(self) -> list[str]:
        """Notes on every episode that stands in no mean."""
        notes = []
        if self._unshared:
            notes.append(f"{self._unshared} tasks were not given to every run, and are left out of all.")
        if self.errors(self._runs):
            notes.append("An episode that failed is left out of its own run's mean alone.")
        if failed := [
            f"{n} of {run.folder.path.name}" for run in self._runs if (n := self.errors([run], _WARM))
        ]:
            notes.append(
                f"Episodes failed at the warm start: {', '.join(failed)}. They are left out of its mean, "
                f"and past {MAX_ERROR_SHARE:.0%} no gain is given."
            )
        return notes

    def of(self, runs: Sequence[ComparedRun], name: str = _FINAL) -> np.ndarray:
        files = (self._by_file[run.folder.path / name] for run in runs)
        return np.array(
            [[file.get(task, {}).get(self._metric, np.nan) for task in self.tasks] for file in files]
        )


def _method(label: str, runs: list[ComparedRun], baseline: list[ComparedRun], scores: _Scores) -> Method:
    own, gain, difference, improvement, verdict = scores.of(runs), None, None, None, "baseline"
    if all(map(scores.has_warm_start, runs)):
        gain = estimate(seeds.difference, own, scores.of(runs, _WARM), paired=True)
    if runs is not baseline:
        other, paired = scores.of(baseline), [run.seed for run in runs] == [run.seed for run in baseline]
        difference = estimate(seeds.difference, own, other, paired=paired)
        improvement = estimate(seeds.chance_of_improvement, *[own, other][:: scores.sign], paired=paired)
        higher, lower = ["better", "worse"][:: scores.sign]
        verdict = higher if difference.low > 0 else lower if difference.high < 0 else "can't tell"
        verdict = verdict if min(len(runs), len(baseline)) >= FEWEST_SEEDS else "too few seeds"
    averages = estimate(seeds.mean, own), estimate(seeds.interquartile_mean, own)
    counts = int((~np.isnan(own)).sum()), scores.errors(runs)
    return Method(label, runs, *averages, gain, difference, improvement, verdict, *counts)


def _cautions(groups: Mapping[str, list[ComparedRun]], differing: Sequence[str]) -> list[str]:
    fewest, notes = min(map(len, groups.values())), []
    trainings = [run.training for runs in groups.values() for run in runs]
    budgets = sorted({training["rl_episodes"] for training in trainings if training.get("rl_episodes")})
    if fewest < FEWEST_SEEDS:
        notes.append(f"There are too few seeds to tell: {fewest}. Run at least {ENOUGH_SEEDS}.")
    elif fewest < ENOUGH_SEEDS:
        notes.append(f"With {fewest} seeds, their spread is poorly known. Run at least {ENOUGH_SEEDS}.")
    if len(groups) > 2:
        notes.append(f"The {len(groups) - 1} verdicts are not corrected for their number.")
    if len(budgets) > 1:
        notes.append(f"The budgets differ, from {budgets[0]} to {budgets[-1]} episodes of RL.")
    if fewest == 1:
        notes.append("With one seed, an interval is over tasks alone.")
    protocols = {label: [run.results["protocol"] for run in runs] for label, runs in groups.items()}
    if helped := [label for label, (protocol, *_) in protocols.items() if protocol.get("saw_labels")]:
        notes.append(
            f"These saw labels, since the gold answer told them when to try again: {', '.join(helped)}."
        )
    if unknown := unchecked_inputs([protocol for some in protocols.values() for protocol in some]):
        notes.append(f"Some runs did not record the code or the files behind {', '.join(unknown)}.")
    if differing:
        notes.append(f"The protocols differ in {', '.join(differing)}.")
    if len({str(run.results["protocol"]["versions"]) for runs in groups.values() for run in runs}) > 1:
        notes.append("The runs were made with different versions of the libraries.")
    return notes
