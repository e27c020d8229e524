"""What groups of runs show: each method's score, and its difference from one of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation import seeds
from reflectgym.evaluation.groups import Run, check_protocols, group_runs
from reflectgym.evaluation.seeds import Estimate, estimate
from reflectgym.files import read_json_values

FEWEST_SEEDS = 3  # for any verdict
ENOUGH_SEEDS = 5
_FINAL, _WARM = "episodes.jsonl", "episodes_warm_start.jsonl"


@dataclass(frozen=True)
class Method:
    label: str
    runs: list[Run]
    mean: Estimate
    iqm: Estimate
    gain: Estimate | None  # over each run's own warm start
    difference: Estimate | None  # from the baseline
    improvement: Estimate | None
    verdict: str


@dataclass(frozen=True)
class Comparison:
    metric: str
    baseline: str
    methods: list[Method]  # best first
    notes: list[str]


def compare(
    runs: Sequence[Run], metric: str | None = None, against: str | None = None, allow: Collection[str] = ()
) -> Comparison:
    differing, groups = check_protocols(runs, allow), group_runs(runs)
    protocol = runs[0].results["protocol"]
    metric = metric or protocol["metric"]
    baseline = against or ("grpo" if "grpo" in groups else next(iter(groups)))
    check_choice("against", baseline, groups)
    scores = _Scores(runs, metric)
    methods = [_method(label, members, groups[baseline], scores) for label, members in groups.items()]
    notes = [
        f"{metric} on {len(scores.tasks)} tasks of {protocol['env']}, split {protocol['split']}. "
        "Brackets are 95% bootstrap intervals over seeds and tasks.",
        *_cautions(groups, runs[0].results["n"] + runs[0].results["errors"] - len(scores.tasks), differing),
    ]
    return Comparison(metric, baseline, sorted(methods, key=lambda method: -method.mean.value), notes)


class _Scores:
    """Each run's score on each of the tasks that all runs have one for."""

    def __init__(self, runs: Sequence[Run], metric: str) -> None:
        paths = [
            path for run in runs for name in (_FINAL, _WARM) if (path := run.folder.path / name).exists()
        ]
        self._by_file = {
            path: {
                row["task_id"]: row["metrics"][metric]
                for row in read_json_values(path)
                if not row["error"] and metric in row["metrics"]
            }
            for path in paths
        }
        self.tasks = sorted(set.intersection(*map(set, self._by_file.values())))
        if not self.tasks:
            known = ", ".join(runs[0].results["metrics"])
            raise InputError(f"No task has a {metric} in every run. Choose metric= from: {known}.")

    def of(self, runs: Sequence[Run], name: str = _FINAL) -> np.ndarray:
        return np.array(
            [[self._by_file[run.folder.path / name][task] for task in self.tasks] for run in runs]
        )


def _method(label: str, runs: list[Run], baseline: list[Run], scores: _Scores) -> Method:
    own, gain, difference, improvement, verdict = scores.of(runs), None, None, None, "baseline"
    if all((run.folder.path / _WARM).exists() for run in runs):
        gain = estimate(seeds.difference, own, scores.of(runs, _WARM), paired=True)
    if runs is not baseline:
        other, paired = scores.of(baseline), [run.seed for run in runs] == [run.seed for run in baseline]
        difference = estimate(seeds.difference, own, other, paired=paired)
        improvement = estimate(seeds.chance_of_improvement, own, other, paired=paired)
        verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "can't tell"
        verdict = verdict if min(len(runs), len(baseline)) >= FEWEST_SEEDS else "too few seeds"
    averages = estimate(seeds.mean, own), estimate(seeds.interquartile_mean, own)
    return Method(label, runs, *averages, gain, difference, improvement, verdict)


def _cautions(groups: Mapping[str, list[Run]], left_out: int, differing: Sequence[str]) -> list[str]:
    fewest, notes = min(map(len, groups.values())), []
    trainings = [run.results["protocol"].get("training") or {} for runs in groups.values() for run in runs]
    budgets = sorted({training["rl_episodes"] for training in trainings if training.get("rl_episodes")})
    if fewest < FEWEST_SEEDS:
        notes.append(f"With {fewest} of them, there are too few seeds to tell. Run at least {ENOUGH_SEEDS}.")
    elif fewest < ENOUGH_SEEDS:
        notes.append(f"With {fewest} seeds, the intervals come out too narrow. Run at least {ENOUGH_SEEDS}.")
    if len(groups) > 2:
        notes.append(f"The {len(groups) - 1} verdicts are not corrected for their number.")
    if len(budgets) > 1:
        notes.append(f"The budgets differ, from {budgets[0]} to {budgets[-1]} episodes of RL.")
    if left_out:
        notes.append(f"{left_out} tasks failed, or have no score, in some run. They are left out of all.")
    if differing:
        notes.append(f"The protocols differ in {', '.join(differing)}.")
    if len({str(run.results["protocol"]["versions"]) for runs in groups.values() for run in runs}) > 1:
        notes.append("The runs were made with different versions of the libraries.")
    return notes
