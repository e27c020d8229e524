"""Whether a slow tool holds up only its own episode: a rollout with and without delays of a long tail.

Each step of each episode sleeps for a log-normal time. No schedule can be faster than the longer of the
rollout's compute and its slowest episode, which is that episode's delays plus its time when played alone.
"""

import argparse
import os
import random
import time
from itertools import islice
from unittest.mock import patch

from train_step import SETTINGS, clock, warm_adapter

from reflectgym.algorithms.history import Schedule
from reflectgym.cli.main import QUIET
from reflectgym.cli.memory import keep_freed_memory
from reflectgym.experiment.builders import build_env, build_local_model
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.inference.adapters import load_adapters
from reflectgym.policies.rollout import RolloutStore

SIGMA = 1.5  # one delay in twenty is twelve times the median


def timed_rollout(policy, env, tasks, seed, median=0.0, only=None):
    """(its seconds, the seconds that each episode slept). `only` plays the episode of that index alone."""
    slept, step = {}, type(env).step
    draws = {index: random.Random(f"{seed}/{index}") for index in range(len(tasks))}
    # Every episode has a task of its own.
    place = {id(task): index for index, task in enumerate(tasks)}

    def slow_step(session, action):
        index = place[id(session.episode.task)]
        time.sleep(delay := median * draws[index].lognormvariate(0, SIGMA))
        slept[index] = slept.get(index, 0) + delay
        return step(session, action)

    store = RolloutStore()
    store.done = {} if only is None else dict.fromkeys(set(range(len(tasks))) - {only})
    with patch.object(type(env), "step", slow_step):
        start = clock()
        rollouts = policy.play(env, tasks, seed, store)
        seconds = clock() - start
    if errors := [one.episode.error for one in rollouts if one and one.episode.error]:
        raise SystemExit(errors[0])
    return seconds, slept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value, as for train.py")
    parser.add_argument("--median", type=float, nargs="+", default=[0.2, 1, 3], help="a delay's, in seconds")
    options = parser.parse_args()
    os.environ.update({**QUIET, **os.environ})
    keep_freed_memory()
    given = {**SETTINGS, **parse_arguments(options.settings)}
    config = load_config(given)
    env = build_env(config, "train")
    # Greedy episodes are the same in every rollout, whatever the engine and the order.
    policy = build_local_model(config, env).at_temperature(0)
    policy.model = load_adapters(policy.model, warm_adapter(config))
    tasks = list(islice(Schedule(env.tasks, config.seed), config.train.episodes_per_step))
    timed_rollout(policy, env, tasks, config.seed, only=0)  # for what happens once in a run
    compute, _ = timed_rollout(policy, env, tasks, config.seed)
    print(f"{policy.engine.name}, {len(tasks)} episodes, {compute:.1f} s of compute")
    print(f"{'Median delay':>14}{'Slowest episode':>17}{'Rollout':>9}{'Ratio':>7}")
    for median in options.median:
        seconds, slept = timed_rollout(policy, env, tasks, config.seed, median)
        index = max(slept, key=slept.get)
        slowest = slept[index] + timed_rollout(policy, env, tasks, config.seed, only=index)[0]
        print(
            f"{median:13.1f}s{slowest:16.1f}s{seconds:8.1f}s{seconds / max(compute, slowest):7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
