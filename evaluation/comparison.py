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
LOWER_IS_BETTER = ("wasted_call_rate", "repeated_call_rate", "retrieval_miss", "policy_error")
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
    if scores.sign < 0:
        notes.append("Lower is better.")
    ranked = sorted(methods, key=lambda method: -scores.sign * method.mean.value)
    return Comparison(metric, baseline, ranked, notes)


class _Scores:
    """Each run's score on each task that failed in no run. It is NaN where the metric doesn't apply."""

    def __init__(self, runs: Sequence[Run], metric: str) -> None:
        self.sign = -1 if metric in LOWER_IS_BETTER else 1
        paths = [
            path for run in runs for name in (_FINAL, _WARM) if (path := run.folder.path / name).exists()
        ]
        self._metric = metric
        self._by_file = {
            path: {row["task_id"]: row["metrics"] for row in read_json_values(path) if not row["error"]}
            for path in paths
        }
        self.tasks = sorted(set.intersection(*(set(self._by_file[run.folder.path / _FINAL]) for run in runs)))
        if lacking := next((run for run in runs if not self.has(run, _FINAL)), None):
            episodes = self._by_file[lacking.folder.path / _FINAL].values()
            known = ", ".join(dict.fromkeys(name for metrics in episodes for name in metrics))
            raise InputError(
                f"No episode of {lacking.folder.path} has a {metric}. Choose metric= from: {known}."
            )

    def has(self, run: Run, name: str) -> bool:
        return run.folder.path / name in self._by_file and not np.isnan(self.of([run], name)).all()

    def of(self, runs: Sequence[Run], name: str = _FINAL) -> np.ndarray:
        files = (self._by_file[run.folder.path / name] for run in runs)
        return np.array(
            [[file.get(task, {}).get(self._metric, np.nan) for task in self.tasks] for file in files]
        )


def _method(label: str, runs: list[Run], baseline: list[Run], scores: _Scores) -> Method:
    own, gain, difference, improvement, verdict = scores.of(runs), None, None, None, "baseline"
    if all(scores.has(run, _WARM) for run in runs):
        gain = estimate(seeds.difference, own, scores.of(runs, _WARM), paired=True)
    if runs is not baseline:
        other, paired = scores.of(baseline), [run.seed for run in runs] == [run.seed for run in baseline]
        difference = estimate(seeds.difference, own, other, paired=paired)
        improvement = estimate(seeds.chance_of_improvement, *[own, other][:: scores.sign], paired=paired)
        higher, lower = ["better", "worse"][:: scores.sign]
        verdict = higher if difference.low > 0 else lower if difference.high < 0 else "can't tell"
        verdict = verdict if min(len(runs), len(baseline)) >= FEWEST_SEEDS else "too few seeds"
    averages = estimate(seeds.mean, own), estimate(seeds.interquartile_mean, own)
    return Method(label, runs, *averages, gain, difference, improvement, verdict)


def _cautions(groups: Mapping[str, list[Run]], left_out: int, differing: Sequence[str]) -> list[str]:
    fewest, notes = min(map(len, groups.values())), []
    trainings = [run.training for runs in groups.values() for run in runs]
    budgets = sorted({training["rl_episodes"] for training in trainings if training.get("rl_episodes")})
    if fewest < FEWEST_SEEDS:
        notes.append(f"With {fewest} of them, there are too few seeds to tell. Run at least {ENOUGH_SEEDS}.")
    elif fewest < ENOUGH_SEEDS:
        notes.append(f"With {fewest} seeds, their spread is poorly known. Run at least {ENOUGH_SEEDS}.")
    if len(groups) > 2:
        notes.append(f"The {len(groups) - 1} verdicts are not corrected for their number.")
    if len(budgets) > 1:
        notes.append(f"The budgets differ, from {budgets[0]} to {budgets[-1]} episodes of RL.")
    if left_out:
        notes.append(f"{left_out} tasks failed in some run. They are left out of all.")
    if differing:
        notes.append(f"The protocols differ in {', '.join(differing)}.")
    if len({str(run.results["protocol"]["versions"]) for runs in groups.values() for run in runs}) > 1:
        notes.append("The runs were made with different versions of the libraries.")
    return notes
