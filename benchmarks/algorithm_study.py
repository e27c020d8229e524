"""The RL algorithms, at equal budgets of sampled tokens. See docs/results/algorithms.md.

python benchmarks/algorithm_study.py OUT [--processes N] [key=value ...]

Each tries learning rates on validation tasks, at a seed that is not reported, until its best has a worse one
on either side. That best is then run at five seeds, and scored on test tasks. Given again, the command goes
on where it stopped.
"""

import argparse
from itertools import product
from pathlib import Path

from parallel_runs import train_all

from reflectgym.algorithms import RL_ALGORITHMS
from reflectgym.evaluation.compare.api import compare
from reflectgym.storage.run_folder import RunFolder

SEEDS, TUNING_SEED, TEACHER_SEED = range(5), 5, 6
RATES = ("1e-5", "3e-5", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2", "3e-2", "1e-1")
FIRST_RATES = ("3e-4", "1e-3", "3e-3")
COMMON = [
    "env=toolworld",
    "model=tiny",
    "env.faults.rate=0.3",  # without faults every algorithm solves nearly every task
    "eval.limit=all",
    "eval.untrained=false",
    "train.validation_tasks=0",
    "wandb.mode=disabled",
]
BUDGET = ["train.tokens=90000", "train.steps=100"]  # the tokens run out first
TEACHER = [
    "algo=dr_grpo",
    "train.steps=40",
    "train.learning_rate=5e-4",
    f"seed={TEACHER_SEED}",
    "eval.split=validation",
]


def methods(teacher: Path) -> dict[str, list[str]]:
    own = {name: [f"algo={name}"] for name in RL_ALGORITHMS}
    return {**own, "distill": ["algo=distill", f"algo.teacher={teacher}"]}


def tuned_rates(out: Path, recipes: dict[str, list[str]], processes: int | None) -> dict[str, str]:
    scores: dict[str, dict[str, float]] = {name: {} for name in recipes}
    trials = list(product(recipes, FIRST_RATES))
    while trials:
        runs = {trial: out / f"{'-'.join(trial)}-{TUNING_SEED}" for trial in trials}
        tuning = [f"seed={TUNING_SEED}", "eval.split=validation"]
        train_all(
            {
                run: [*recipes[name], f"train.learning_rate={rate}", *tuning]
                for (name, rate), run in runs.items()
            },
            processes,
        )
        for (name, rate), run in runs.items():
            scores[name][rate] = RunFolder.open(run).results()["metrics"]["success"]
        best = {name: max(own, key=own.__getitem__) for name, own in scores.items()}
        near = (
            (name, RATES[max(0, RATES.index(rate) - 1) : RATES.index(rate) + 2])
            for name, rate in best.items()
        )
        trials = [(name, rate) for name, rates in near for rate in rates if rate not in scores[name]]
    tried = [rate for rate in RATES if any(rate in own for own in scores.values())]
    print(f"| Validation success | {' | '.join(tried)} |\n" + "|---" * (1 + len(tried)) + "|")
    for name, own in scores.items():
        print(
            f"| {name} | {' | '.join(f'{own[rate]:.3f}' if rate in own else '' for rate in tried)} |",
            flush=True,
        )
    return best


def study(out: Path, processes: int | None, settings: list[str]) -> None:
    train_all({out / "teacher": [*COMMON, *TEACHER]}, processes)
    recipes = {name: [*COMMON, *BUDGET, *settings, *own] for name, own in methods(out / "teacher").items()}
    rates = tuned_rates(out / "tuning", recipes, processes)
    train_all(
        {
            out / "runs" / f"{name}-{seed}": [
                *recipes[name],
                f"train.learning_rate={rates[name]}",
                f"seed={seed}",
            ]
            for seed, name in product(SEEDS, recipes)
        },
        processes,
    )
    print(compare(out / "runs", out=out / "comparison", x="tokens"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--processes", type=int)
    parser.add_argument("settings", nargs="*")
    study(**vars(parser.parse_intermixed_args()))
