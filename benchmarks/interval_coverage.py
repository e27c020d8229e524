"""How often each 95% interval covers the truth, in simulation. See docs/results/intervals.md.

python benchmarks/interval_coverage.py [--trials N] [--only KIND ...]

A run solves a task where level + task's effect + seed's effect + noise is above 0, all of them normal.
So each true mean is known exactly. Cells that come out lowest are simulated again with ten times the trials,
since the least of many noisy shares is too low by chance.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import ndtr, ndtri

from reflectgym.evaluation import seeds
from reflectgym.evaluation.report.curves import band
from reflectgym.evaluation.statistics import balanced_accuracy, change_interval, mean_interval

RATES = (0.01, 0.05, 0.2, 0.5, 0.9, 0.99)
TASKS = (5, 20, 100, 500)
SEEDS = (3, 5, 10)
TASK_SPREADS = (0.0, 1.5)
SEED_SPREADS = (0.0, 0.2, 0.6)  # At a rate of 0.5, runs' scores then deviate by up to 0, 0.08 and 0.2.
RETRIED = 6
_QUANTILES = ndtri((np.arange(400) + 0.5) / 400)

Trial = tuple[float, float, float]  # the truth, and the interval's ends


@dataclass(frozen=True)
class World:
    rate: float
    tasks: int
    task_spread: float
    seeds: int = 1
    seed_spread: float = 0.0

    def scores(self, rng: np.random.Generator, *rates: float, shared: float = 0.0) -> list[np.ndarray]:
        """[seed, task] for a method at each rate. They share the tasks, and some of their seeds' variance."""
        tasks, common = rng.normal(0, self.task_spread, self.tasks), rng.normal(size=(self.seeds, 1))
        found = []
        for rate in rates:
            own = shared**0.5 * common + (1 - shared) ** 0.5 * rng.normal(size=(self.seeds, 1))
            noise = rng.normal(size=(self.seeds, self.tasks))
            found.append((self.level(rate) + tasks + self.seed_spread * own + noise > 0).astype(float))
        return found

    def level(self, rate: float) -> float:
        return float(ndtri(rate) * (1 + self.task_spread**2 + self.seed_spread**2) ** 0.5)

    @property
    def rival(self) -> float:
        """The rate of another method, which lies well apart."""
        return float(ndtr(ndtri(self.rate) - 0.5))


def success(world: World, rng: np.random.Generator) -> Trial:
    return world.rate, *mean_interval(world.scores(rng, world.rate)[0][0])


def f1(world: World, rng: np.random.Generator) -> Trial:
    """Half of the tasks give partial credit, or with a spread of tasks all of them do."""
    partial = rng.beta(2 * world.rate, 2 * (1 - world.rate), world.tasks)
    whole = rng.random(world.tasks) < (0 if world.task_spread else 0.5)
    return world.rate, *mean_interval(np.where(whole, rng.random(world.tasks) < world.rate, partial))


def rounds(world: World, rng: np.random.Generator) -> Trial:
    """A solved task takes 2 rounds, and any other all 6."""
    return 6 - 4 * world.rate, *mean_interval(6 - 4 * world.scores(rng, world.rate)[0][0], (0, 6))


def gain(world: World, rng: np.random.Generator) -> Trial:
    before, after = world.scores(rng, world.rival, world.rate)
    return world.rate - world.rival, *change_interval(before[0], after[0])


def verdicts(world: World, rng: np.random.Generator) -> Trial:
    """Fewer episodes reach each later position, where other classes are common and recalls are lower."""
    shares = np.array([[0.85, 0.1, 0.05], [0.25, 0.25, 0.5], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]])
    recalls = ndtr(ndtri(world.rate) - np.array([[0], [0.5], [0.5], [1]]) - [0, 0.5, 0.25])
    return _verdicts(world, rng, np.array([1, 0.6, 0.3, 0.1]), shares, recalls)


def sparse_verdicts(world: World, rng: np.random.Generator) -> Trial:
    """Long episodes, in which each position has a common class and a rare one."""
    shares, recalls = np.tile([0.95, 0.05], (8, 1)), np.tile([world.rate, world.rival], (8, 1))
    return _verdicts(world, rng, np.ones(8), shares, recalls)


def _verdicts(
    world: World, rng: np.random.Generator, reached: np.ndarray, shares: np.ndarray, recalls: np.ndarray
) -> Trial:
    """The truth is that of the positions and the classes that count, at the positions' true weights."""
    positions, classes = shares.shape
    levels, found = ndtri(recalls) * np.hypot(1, world.task_spread), None
    while found is None:
        truths = (rng.random((world.tasks, positions, 1)) > shares.cumsum(1)[:, :-1]).sum(2, keepdims=True)
        judged = (truths == np.arange(classes)) & (rng.random((world.tasks, 1, 1)) < reached[:, None])
        effects = rng.normal(0, world.task_spread, (world.tasks, 1, 1))
        right = judged & (levels + effects + rng.normal(size=judged.shape) > 0)
        columns = [counts.reshape(world.tasks, -1).astype(int) for counts in (judged, right)]
        found = balanced_accuracy(*columns, np.arange(positions).repeat(classes))
    occurs = judged.any(0)
    kept = occurs.sum(1) > 1
    accuracies = np.average(recalls[kept], 1, occurs[kept])
    return np.average(accuracies, weights=reached[kept]), *found.interval


def _over_seeds(truth: float, statistic: seeds.Statistic, *scores: np.ndarray, paired: bool = False) -> Trial:
    found = seeds.estimate(statistic, *scores, paired=paired)
    return truth, found.low, found.high


def mean(world: World, rng: np.random.Generator) -> Trial:
    return _over_seeds(world.rate, seeds.mean, *world.scores(rng, world.rate))


def partial_mean(world: World, rng: np.random.Generator) -> Trial:
    """Of a metric that applies to a third of the episodes."""
    (scores,) = world.scores(rng, world.rate)
    scores[:, 1:][rng.random((world.seeds, world.tasks - 1)) > 1 / 3] = np.nan
    return _over_seeds(world.rate, seeds.mean, scores)


def iqm(world: World, rng: np.random.Generator) -> Trial:
    runs = ndtr((world.level(world.rate) + world.seed_spread * _QUANTILES) / np.hypot(1, world.task_spread))
    return _over_seeds(
        seeds.interquartile_mean(runs), seeds.interquartile_mean, *world.scores(rng, world.rate)
    )


def no_difference(world: World, rng: np.random.Generator) -> Trial:
    """A miss here is a false verdict."""
    return _over_seeds(0, seeds.difference, *world.scores(rng, world.rate, world.rate), paired=True)


def paired_difference(world: World, rng: np.random.Generator) -> Trial:
    scores = world.scores(rng, world.rate, world.rival, shared=0.7)
    return _over_seeds(world.rate - world.rival, seeds.difference, *scores, paired=True)


def difference(world: World, rng: np.random.Generator) -> Trial:
    scores = world.scores(rng, world.rate, world.rival)
    return _over_seeds(world.rate - world.rival, seeds.difference, *scores)


def improvement(world: World, rng: np.random.Generator) -> Trial:
    """The truth is the chance that one run's true score is above the other's."""
    lead = world.level(world.rate) - world.level(world.rival)
    truth = ndtr(lead / (world.seed_spread * 2**0.5)) if world.seed_spread else 1
    return _over_seeds(truth, seeds.chance_of_improvement, *world.scores(rng, world.rate, world.rival))


def curve(world: World, rng: np.random.Generator) -> Trial:
    """One step, in which each seed draws its own tasks and plays a group of 8 at each."""
    effects = rng.normal(0, world.task_spread, (world.seeds, world.tasks))
    chances = ndtr(world.level(world.rate) + effects + rng.normal(0, world.seed_spread, (world.seeds, 1)))
    return world.rate, *band(rng.binomial(8, chances).mean(1) / 8, world.tasks)


Kind = Callable[[World, np.random.Generator], Trial]
OF_ONE_RUN: tuple[Kind, ...] = (success, f1, rounds, gain, verdicts, sparse_verdicts)
OVER_SEEDS = (mean, partial_mean, iqm, no_difference, paired_difference, difference, improvement, curve)


def worlds(kind: Kind) -> Iterator[World]:
    more = () if kind in OF_ONE_RUN else (SEEDS, SEED_SPREADS)
    return (World(*cell) for cell in product(RATES, TASKS, TASK_SPREADS, *more))


def measure(kind: Kind, world: World, trials: int, seed: int = 0) -> tuple[float, float]:
    """The share of intervals that cover the truth, and their mean width."""
    rng = np.random.default_rng(seed)
    truth, low, high = np.array([kind(world, rng) for _ in range(trials)]).T
    return float(((low <= truth) & (truth <= high)).mean()), float((high - low).mean())


def row(kind: Kind, trials: int) -> str:
    found = {world: measure(kind, world, trials, seed) for seed, world in enumerate(worlds(kind), 1)}
    lowest = sorted(found, key=found.__getitem__)[:RETRIED]
    again = {world: measure(kind, world, 10 * trials)[0] for world in lowest}
    worst, average = min(again, key=again.__getitem__), np.mean([share for share, _ in found.values()])
    return f"| {kind.__name__} | {again[worst]:.3f} | {average:.3f} | {worst} |"


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (*OF_ONE_RUN, *OVER_SEEDS)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=kinds, default=list(kinds))
    arguments = parser.parse_args()
    print("| Interval | Lowest coverage | Mean coverage | Lowest at |\n|---|---|---|---|")
    for name in arguments.only:
        print(row(kinds[name], arguments.trials), flush=True)
