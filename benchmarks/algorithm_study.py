"""The ten RL algorithms, at equal budgets of episodes and of tuning.

python benchmarks/algorithm_study.py OUT [key=value ...]

Each tries the same learning rates on validation tasks, at a seed that is not reported. Its best is then
run at five seeds, and scored on test tasks. Given again, the command goes on where it stopped.
"""

import argparse
from itertools import product
from pathlib import Path

from parallel_runs import train_all

from reflectgym.algorithms import RL_ALGORITHMS
from reflectgym.evaluation.compare.api import compare
from reflectgym.storage.run_folder import RunFolder

SEEDS, TUNING_SEED = range(5), 5
RATES = ("1e-4", "3e-4", "1e-3")
COMMON = [
    "env=toolworld",
    "model=tiny",
    "env.faults.rate=0.3",  # without faults every algorithm solves nearly every task
    "eval.limit=all",
    "eval.untrained=false",
    "wandb.mode=disabled",
]


def recipe(algo: str, rate: str, seed: int, settings: list[str]) -> list[str]:
    return [*COMMON, *settings, f"algo={algo}", f"train.learning_rate={rate}", f"seed={seed}"]


def tuned_rates(out: Path, settings: list[str]) -> dict[str, str]:
    trials = {(algo, rate): out / f"{algo}-{rate}" for algo, rate in product(RL_ALGORITHMS, RATES)}
    train_all(
        {
            run: [*recipe(*trial, TUNING_SEED, settings), "eval.split=validation"]
            for trial, run in trials.items()
        }
    )
    scores = {trial: RunFolder.open(run).results()["metrics"]["success"] for trial, run in trials.items()}
    print(f"| Validation success | {' | '.join(RATES)} |\n" + "|---" * (1 + len(RATES)) + "|")
    for algo in RL_ALGORITHMS:
        print(f"| {algo} | {' | '.join(f'{scores[algo, rate]:.3f}' for rate in RATES)} |")
    return {algo: max(RATES, key=lambda rate: scores[algo, rate]) for algo in RL_ALGORITHMS}


def study(out: Path, settings: list[str]) -> None:
    rates = tuned_rates(out / "tuning", settings)
    train_all(
        {
            out / "runs" / f"{algo}-{seed}": recipe(algo, rates[algo], seed, settings)
            for algo, seed in product(RL_ALGORITHMS, SEEDS)
        }
    )
    print(compare(out / "runs", out=out / "comparison"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    study(**vars(parser.parse_args()))
