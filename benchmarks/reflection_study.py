"""Do reflection and process rewards help a policy recover from faults? The tables of docs/reflection.md.

python benchmarks/reflection_study.py OUT [key=value ...]

Each condition is a `train.py` run for each seed. Runs that OUT already holds are not made again.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from parallel_runs import train_all
from scipy import stats

from reflectgym.evaluation.run_folder import RunFolder

SEEDS = range(5)
COMMON = [
    "env=toolworld",
    "model=tiny",
    "env.faults.rate=0.3",
    "train.steps=30",
    "eval.limit=all",
    "eval.untrained=false",
    "wandb.mode=disabled",
]
OUTCOME_ONLY = [f"rewards.{name}.weight=0" for name in ("format", "tool_match", "parameters", "reflection")]
CONDITIONS = {
    "reflection, all rewards": ["env.reflection=step"],
    "reflection, outcome only": ["env.reflection=step", *OUTCOME_ONLY],
    "no reflection, all rewards": ["env.reflection=off"],
    "no reflection, outcome only": ["env.reflection=off", *OUTCOME_ONLY],
}
CONTRASTS = {
    "reflection, under all rewards": ("reflection, all rewards", "no reflection, all rewards"),
    "reflection, under outcome only": ("reflection, outcome only", "no reflection, outcome only"),
    "process rewards, with reflection": ("reflection, all rewards", "reflection, outcome only"),
    "process rewards, without reflection": ("no reflection, all rewards", "no reflection, outcome only"),
}
COLUMNS = {
    "Success, warm start": ("warm_start", "success"),
    "Success, after RL": ("rl", "success"),
    "Recovery, warm start": ("warm_start", "recovery_rate"),
    "Recovery, after RL": ("rl", "recovery_rate"),
}


def folder(out: Path, condition: str, seed: int) -> Path:
    return out / f"{condition.replace(',', '').replace(' ', '-')}-{seed}"


def scores(out: Path, condition: str) -> np.ndarray:
    """[seed, column]."""
    runs = [RunFolder.open(folder(out, condition, seed)).results()["stages"] for seed in SEEDS]
    return np.array([[run[stage]["metrics"][metric] for stage, metric in COLUMNS.values()] for run in runs])


def table(heading: str, rows: dict[str, np.ndarray], sign: str = "") -> str:
    """Each cell is a mean over seeds, and half the width of its 95% t interval."""
    lines = [f"| {heading} | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"]
    for name, values in rows.items():
        margins = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        cells = (
            f"{mean:{sign}.3f} ± {margin:.3f}" for mean, margin in zip(values.mean(0), margins, strict=True)
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    train_all(
        {
            folder(arguments.out, name, seed): [*COMMON, *own, *arguments.settings, f"seed={seed}"]
            for (name, own), seed in product(CONDITIONS.items(), SEEDS)
        }
    )
    measured = {name: scores(arguments.out, name) for name in CONDITIONS}
    effects = {name: measured[first] - measured[second] for name, (first, second) in CONTRASTS.items()}
    print(table("Condition", measured), table("Effect of", effects, "+"), sep="\n\n")
