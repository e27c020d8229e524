"""Does RL alone teach a real task? See docs/results/training.md.

python benchmarks/rl_alone.py OUT [--seeds N] [--processes N]

Each seed is a run of `preset=bfcl_rl`. Runs that OUT already holds are not made again.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from parallel_runs import train_all

from reflectgym import Status, load_run
from reflectgym.cli.main import main
from reflectgym.evaluation.report.curves import rl_log
from reflectgym.storage.run_folder import RunFolder

WINDOW = 12  # steps: one alone has only two tasks


def learning_curves(folders: list[Path]) -> Figure:
    """Each seed's success in training as a moving mean, beside its held-out success before and after."""
    figure = Figure((8, 3), layout="constrained")
    training, held_out = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    for seed, folder in enumerate(folders):
        log, stages = rl_log(RunFolder(folder)), load_run(folder).results["stages"]
        means = np.convolve([step["success"] for step in log], np.ones(WINDOW) / WINDOW, "valid")
        training.plot([step["episodes"] for step in log[WINDOW - 1 :]], means, label=f"seed {seed}")
        held_out.plot(["before RL", "after RL"], [one["metrics"]["success"] for one in stages.values()], "o-")
    training.set(title=f"Train tasks, sampled (mean of the last {WINDOW} steps)", xlabel="Episodes of RL")
    training.set(ylabel="Success on BFCL", xlim=0, ylim=0)
    training.legend(frameon=False)
    held_out.set(title="Test tasks, greedy", xlim=(-0.4, 1.4))
    return figure


def print_calls(folders: list[Path], stage: str) -> None:
    """How far the calls get, which shows how much of a gain is only the format."""
    episodes = [episode for folder in folders for episode in load_run(folder).episodes(stage)]
    first = [(one.results[0], one.task.needs[0].call) for one in episodes if one.results and one.task.needs]
    counts = {
        "readable": sum(result.status != Status.MALFORMED for result, _ in first),
        "right function": sum(result.call.name == gold.name for result, gold in first),
        "fits its schema": sum(result.status == Status.OK for result, _ in first),
    }
    print(f"{stage}:", ", ".join(f"{name} {count / len(episodes):.2f}" for name, count in counts.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    runs = {arguments.out / f"seed-{n}": ["preset=bfcl_rl", f"seed={n}"] for n in range(arguments.seeds)}
    train_all(runs, arguments.processes)
    main(["compare", *map(str, runs), f"out={arguments.out / 'comparison'}"])
    for name in ("warm_start", "rl"):
        print_calls(list(runs), name)
    learning_curves(list(runs)).savefig(arguments.out / "rl-alone.png", dpi=110)
