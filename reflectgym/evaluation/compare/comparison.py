"""What groups of runs show: each method's score, and its difference from one of them."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from reflectgym.envs.qa.sets import SET, in_order
from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation import seeds
from reflectgym.evaluation.compare.groups import (
    KIND,
    ComparedRun,
    check_protocols,
    default_baseline,
    group_runs,
)
from reflectgym.evaluation.compare.set_table import SetTable, set_table
from reflectgym.evaluation.compare.tables import Comparison, Method
from reflectgym.evaluation.protocols import unchecked_inputs
from reflectgym.evaluation.reward_versions import is_of_rewards, mixed_versions
from reflectgym.evaluation.scores import MAX_ERROR_SHARE, are_too_many
from reflectgym.evaluation.stages import STAGES, was_corrected
from reflectgym.io.files import read_json_values
from reflectgym.progress import warn

FEWEST_SEEDS = 3  # With fewer, no verdict is given.
ENOUGH_SEEDS = 5
LOWER_IS_BETTER = ("wasted_call_rate", "repeated_call_rate", "retrieval_miss", "policy_error")


class _When(Enum):
    """Which of a run's evaluations is meant."""

    FINAL = auto()
    BEFORE_RL = auto()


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
    mixed = mixed_versions(run.results["protocol"] for run in runs)
    if mixed and is_of_rewards(metric):
        raise InputError(mixed)
    baseline = default_baseline(groups)
    if against and (against in groups or against != groups[baseline][0].settings[KIND]):
        check_choice("against", baseline := against, groups)
    scores = _Scores(runs, metric)
    methods = [_method(label, members, groups[baseline], scores) for label, members in groups.items()]
    cautions = [*_cautions(groups, differing), *([mixed] if mixed else []), *scores.omissions()]
    if left_out:
        cautions.append(f"These runs are left out, which may bias the rest: {', '.join(left_out)}.")
    if scores.sign < 0:
        cautions.append("Lower is better.")
    ranked = sorted(methods, key=lambda method: -scores.sign * method.mean.value)
    sets = _by_set(ranked, scores, metric, cautions)
    notes = [
        f"{metric} on {len(scores.tasks)} tasks of {protocol['env']}, split {protocol['split']}. "
        "Brackets are 95% intervals over seeds and tasks. n and the errors count episodes, over all seeds.",
        *["This table pools the sets' tasks, so large sets weigh more than in their average."] * bool(sets),
        *[f"The {len(groups) - 1} verdicts are not corrected for their number."] * (len(groups) > 2),
        *cautions,
        *_stage_notes(methods),
    ]
    return Comparison(metric, baseline, ranked, notes, len(scores.tasks), left_out, sets)


def _by_set(
    methods: Sequence[Method], scores: "_Scores", metric: str, cautions: list[str]
) -> SetTable | None:
    """There is no table of one set, nor of a metric that some set lacks."""
    sets = np.array([scores.set_of.get(task) for task in scores.tasks])
    if None in sets or len(names := in_order(sets.tolist())) < 2:
        return None
    wholes = [(one, scores.of(one.runs)) for one in methods]
    arrays = {one.label: {name: whole[:, sets == name] for name in names} for one, whole in wholes}
    if any(np.isnan(array).all(1).any() for own in arrays.values() for array in own.values()):
        return None
    return set_table(metric, arrays, methods[0].runs[0].results["protocol"], cautions)


class _Scores:
    """Each run's score on each task. It is NaN where the metric doesn't apply, or its own episode failed."""

    def __init__(self, runs: Sequence[ComparedRun], metric: str) -> None:
        self.sign = -1 if metric in LOWER_IS_BETTER else 1
        self._metric, self._runs = metric, runs
        self._by_file: dict[tuple[Path, _When], dict[str, dict[str, float]]] = {}
        self._failed: dict[tuple[Path, _When], set[str]] = {}
        self.set_of: dict[str, str | None] = {}
        cluster_of: dict[str, str] = {}
        for run, when in product(runs, _When):
            rows, key = _rows(run, when), (run.folder.path, when)
            self._by_file[key] = {row["task_id"]: {} if row["error"] else row["metrics"] for row in rows}
            self.set_of |= {row["task_id"]: row.get("task", {}).get("tags", {}).get(SET) for row in rows}
            cluster_of |= {
                row["task_id"]: name for row in rows if (name := row.get("task", {}).get("cluster"))
            }
            self._failed[key] = {row["task_id"] for row in rows if row["error"]}
        played = [set(self._by_file[run.folder.path, _When.FINAL]) for run in runs]
        self.tasks = sorted(set.intersection(*played))
        self.clusters = list(map(cluster_of.get, self.tasks))
        self._unshared = len(set.union(*played)) - len(self.tasks)
        if not self.tasks:
            raise InputError("The runs played no task in common. Evaluate them on the same data and split.")
        if lacking := next((run for run in runs if not self.has(run, _When.FINAL)), None):
            episodes = self._by_file[lacking.folder.path, _When.FINAL].values()
            known = ", ".join(dict.fromkeys(name for metrics in episodes for name in metrics))
            raise InputError(
                f"No episode of {lacking.folder.path} has a {metric}. Choose metric= from: {known}."
            )

    def has(self, run: ComparedRun, when: _When) -> bool:
        return not np.isnan(self.of([run], when)).all()

    def errors(self, runs: Sequence[ComparedRun], when: _When = _When.FINAL) -> int:
        return sum(len(self._failed[run.folder.path, when].intersection(self.tasks)) for run in runs)

    def has_start_of_rl(self, run: ComparedRun) -> bool:
        errors = self.errors([run], _When.BEFORE_RL)
        return self.has(run, _When.BEFORE_RL) and not are_too_many(errors, len(self.tasks))

    def omissions(self) -> list[str]:
        """Notes on every episode that stands in no mean."""
        notes = []
        if self._unshared:
            notes.append(f"{self._unshared} tasks were not given to every run, and are left out of all.")
        if self.errors(self._runs):
            notes.append("An episode that failed is left out of its own run's mean alone.")
        if failed := [
            f"{n} of {run.folder.path.name}"
            for run in self._runs
            if (n := self.errors([run], _When.BEFORE_RL))
        ]:
            notes.append(
                f"Episodes failed before RL: {', '.join(failed)}. They are left out of that stage's mean, "
                f"and past {MAX_ERROR_SHARE:.0%} no gain is given."
            )
        return notes

    def of(self, runs: Sequence[ComparedRun], when: _When = _When.FINAL) -> np.ndarray:
        files = (self._by_file[run.folder.path, when] for run in runs)
        return np.array(
            [[file.get(task, {}).get(self._metric, np.nan) for task in self.tasks] for file in files]
        )


def _rows(run: ComparedRun, when: _When) -> list[dict[str, Any]]:
    if when is _When.FINAL:
        return read_json_values(run.folder.path / "episodes.jsonl")
    path = run.folder.path / f"episodes_{run.stage_before_rl}.jsonl"
    return read_json_values(path) if run.stage_before_rl and path.exists() else []


def _method(label: str, runs: list[ComparedRun], baseline: list[ComparedRun], scores: _Scores) -> Method:
    own, gain, difference, improvement, verdict = scores.of(runs), None, None, None, "baseline"
    estimate = partial(seeds.estimate, clusters=scores.clusters)
    if all(map(scores.has_start_of_rl, runs)):
        gain = estimate(seeds.difference, own, scores.of(runs, _When.BEFORE_RL), paired=True)
    if runs is not baseline:
        other, paired = scores.of(baseline), [run.seed for run in runs] == [run.seed for run in baseline]
        difference = estimate(seeds.difference, own, other, paired=paired)
        improvement = estimate(seeds.chance_of_improvement, *[own, other][:: scores.sign], paired=paired)
        higher, lower = ["better", "worse"][:: scores.sign]
        verdict = higher if difference.low > 0 else lower if difference.high < 0 else "can't tell"
        verdict = verdict if min(len(runs), len(baseline)) >= FEWEST_SEEDS else "too few seeds"
    averages = estimate(seeds.mean, own), estimate(seeds.interquartile_mean, own)
    counts = int((~np.isnan(own)).sum()), scores.errors(runs)
    corrected = was_corrected(runs[0].results["protocol"])
    return Method(label, runs, *averages, gain, difference, improvement, verdict, *counts, corrected)


def _stage_notes(methods: Sequence[Method]) -> list[str]:
    starts: dict[str, list[str]] = {}
    for method in methods:
        if method.gain and (stage := method.runs[0].stage_before_rl):
            starts.setdefault(STAGES[stage][1], []).append(method.label)
    named = [stage + f" ({', '.join(labels)})" * (len(starts) > 1) for stage, labels in starts.items()]
    notes = [f"The gain of RL is over the stage before it: {'; '.join(named)}."] if named else []
    if any(method.corrected for method in methods):
        notes.append("The correction is supervised by the train labels, and its gain is not RL's.")
    return notes


def _spent_equal_tokens(runs: Sequence[ComparedRun]) -> bool:
    """Whether all the runs with RL had one budget of tokens, and used it up."""
    trained = [run for run in runs if run.training.get("rl_episodes")]
    budget, *others = {run.settings.get("train.tokens") for run in trained}
    return bool(budget) and not others and all(run.training.get("rl_tokens", 0) >= budget for run in trained)


def _cautions(groups: Mapping[str, list[ComparedRun]], differing: Sequence[str]) -> list[str]:
    fewest, notes = min(map(len, groups.values())), []
    trainings = [run.training for runs in groups.values() for run in runs]
    budgets = sorted({training["rl_episodes"] for training in trainings if training.get("rl_episodes")})
    if fewest < FEWEST_SEEDS:
        notes.append(f"There are too few seeds to tell: {fewest}. Run at least {ENOUGH_SEEDS}.")
    elif fewest < ENOUGH_SEEDS:
        notes.append(f"With {fewest} seeds, their spread is poorly known. Run at least {ENOUGH_SEEDS}.")
    if len(budgets) > 1 and not _spent_equal_tokens([run for runs in groups.values() for run in runs]):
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
