"""Do reflection and process rewards help a policy recover from faults? See docs/results/reflection.md.

python benchmarks/reflection_study.py OUT [--study tiny|rewards|pretrained] [--processes N] [key=value ...]

Each condition is a `train.py` run for each seed. Runs that OUT already holds are not made again.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from parallel_runs import train_all

from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.report.cells import interval_cell
from reflectgym.evaluation.seeds import Estimate, difference, estimate, mean

COMMON = [
    "env=toolworld",
    "env.faults.rate=0.3",
    "profile=cpu",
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


@dataclass(frozen=True)
class Study:
    """A model and its recipe, with the conditions and the number of seeds that it is run at."""

    settings: list[str]
    conditions: list[str]
    seeds: int


TINY = ["model=tiny", "train.steps=30", "eval.limit=all"]
STUDIES = {
    "tiny": Study(TINY, list(CONDITIONS), 5),
    "rewards": Study(TINY, list(CONTRASTS["process rewards, with reflection"]), 5),
    # An irrelevant result has no error message. Only reading it shows that it is about something else.
    "pretrained": Study(
        ["env.tools=5", "env.faults.kinds=[irrelevant]"],
        list(CONTRASTS["reflection, under all rewards"]),
        3,
    ),
}
COLUMNS = {
    "Success, warm start": ("episodes_warm_start.jsonl", "success"),
    "Success, after RL": ("episodes.jsonl", "success"),
    "Recovery, warm start": ("episodes_warm_start.jsonl", "recovery_rate"),
    "Recovery, after RL": ("episodes.jsonl", "recovery_rate"),
}


def folder(out: Path, condition: str, seed: int) -> Path:
    return out / f"{condition.replace(',', '').replace(' ', '-')}-{seed}"


def scores(out: Path, condition: str, seeds: int, file: str, metric: str) -> np.ndarray:
    """[seed, task]. It is NaN where the metric doesn't apply, or the episode failed."""
    runs = [read_episodes(folder(out, condition, seed) / file) for seed in range(seeds)]
    return np.array([[np.nan if e.error else e.metrics.get(metric, np.nan) for e in run] for run in runs])


def table(heading: str, rows: dict[str, list[Estimate]], sign: str = "") -> str:
    """Each cell is a mean, with its 95% interval over seeds and tasks."""
    lines = [f"| {heading} | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"]
    for name, estimates in rows.items():
        cells = (interval_cell(one.value, [one.low, one.high], sign) for one in estimates)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--study", choices=STUDIES, default="tiny")
    parser.add_argument("--processes", type=int)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_intermixed_args()
    study, out = STUDIES[arguments.study], arguments.out
    common = [*COMMON, *study.settings, *arguments.settings]
    runs = product(range(study.seeds), study.conditions)
    train_all(
        {folder(out, name, seed): [*common, *CONDITIONS[name], f"seed={seed}"] for seed, name in runs},
        arguments.processes,
    )
    measured = {
        name: [scores(out, name, study.seeds, *one) for one in COLUMNS.values()] for name in study.conditions
    }
    means = {name: [estimate(mean, column) for column in columns] for name, columns in measured.items()}
    effects = {
        name: [
            estimate(difference, *pair, paired=True) for pair in zip(measured[a], measured[b], strict=True)
        ]
        for name, (a, b) in CONTRASTS.items()
        if a in measured and b in measured
    }
    print(table("Condition", means), table("Effect of", effects, "+"), sep="\n\n")
    for name, (success, after, *_) in measured.items():
        print(
            f"{name}: n={success.size} a stage, errors={np.isnan(success).sum()} and {np.isnan(after).sum()}"
        )
