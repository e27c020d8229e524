"""What each of the CPU's kernels gains in the step of train_step.py, by turning it off.

A shared machine's speed drifts by more than a kernel gains. So each pass of the model is run in every way,
one right after the other, and the ways take turns to go first.
"""

import argparse
import os
import time
from collections import Counter
from contextlib import ExitStack
from itertools import count, islice
from unittest.mock import patch

from processes import apart
from train_step import SETTINGS, configured, warm_adapter

from reflectgym.algorithms.history import Schedule
from reflectgym.cli.main import QUIET
from reflectgym.cli.memory import HUGE_PAGES, keep_freed_memory
from reflectgym.experiment.builders import build_env, build_local_model
from reflectgym.experiment.keys import parse_arguments
from reflectgym.inference import scoring
from reflectgym.inference.adapters import load_adapters, unfreeze
from reflectgym.inference.cpu import linear, patching
from reflectgym.inference.engines import decoders
from reflectgym.io.cache import stable_number

ALL_ON = "all on"
OFF = {
    ALL_ON: [],
    "weights in 16 bits": [(linear, "packed_halves", lambda _: None)],
    "the sampler's layer": [(patching, "LAYERS", set())],
    "all linear kernels": [(patching, "_fast_linears", lambda _: set())],
    "tree attention": [(scoring, "suits_tree_attention", lambda *_: False)],
}
SAMPLING, UPDATING = list(OFF)[:-1], [ALL_ON, *list(OFF)[-2:]]  # the ways that differ in each phase


def turned_off(kernel):
    patches = ExitStack()
    for change in OFF.get(kernel, ()):
        patches.enter_context(patch.object(*change))
    return patches


def in_turn(turn, kernels):
    return kernels[turn % len(kernels) :] + kernels[: turn % len(kernels)]


def time_rollout(policy, env, tasks, seed):
    """(the seconds of each way, the rollouts)."""
    forwards, seconds, run_packed, passes = {}, Counter(), decoders.run_packed, count()
    for kernel in [None, *SAMPLING]:
        with turned_off(kernel), patching.sampling_kernels(policy.model):
            forwards[kernel] = {layer: layer.forward for layer in policy.model.modules()}

    def run(kernel, arguments):
        with turned_off(kernel), patching._replaced(forwards[kernel], forwards[kernel].get):
            start = time.perf_counter()
            logits = run_packed(*arguments)
            seconds[kernel] += time.perf_counter() - start
        return logits

    def every_way(*arguments):
        # This one is not compared. It pays for the cache's new pages, and for what happens once in a run.
        logits = run(None, arguments)
        for kernel in in_turn(next(passes), SAMPLING):
            run(kernel, arguments)
        return logits

    with patch.object(decoders, "run_packed", every_way):
        return seconds, policy.play(env, tasks, seed)


def time_update(model, batches):
    seconds = Counter()
    # The first pass is of the way that takes most memory, so that no later one pays for new pages.
    turns = [("all linear kernels", max(batches, key=lambda batch: sum(len(one.ids) for one in batch)))]
    turns += [(kernel, batch) for turn, batch in enumerate(batches) for kernel in in_turn(turn, UPDATING)]
    for number, (kernel, sequences) in enumerate(turns):
        with turned_off(kernel), patching.training_kernels(model.train()):
            start = time.perf_counter()
            scoring.score_tokens(model, sequences).sum().backward()
            seconds[kernel] += (time.perf_counter() - start) * bool(number)
    return seconds


def measure(config, adapter):
    keep_freed_memory()
    env, size = build_env(config, "train"), config.train.group_size
    policy = build_local_model(config, env).at_temperature(config.train.temperature)
    policy.model = load_adapters(policy.model, adapter)
    unfreeze(policy.model)
    chosen = islice(Schedule(env.tasks, config.seed), config.train.tasks_per_step)
    tasks = [task for task in chosen for _ in range(size)]
    sampling, rollouts = time_rollout(
        policy, env, tasks, stable_number(config.seed, 0)
    )  # a first step's seed
    sequences = [rollout.sequence() for rollout in rollouts]
    updating = time_update(policy.model, [sequences[at : at + size] for at in range(0, len(sequences), size)])
    return {kernel: [phase.get(kernel, phase[ALL_ON]) for phase in (sampling, updating)] for kernel in OFF}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value, as for train.py")
    os.environ.update({**QUIET, **HUGE_PAGES, **os.environ})
    given = {**SETTINGS, **parse_arguments(parser.parse_args().settings)}
    seconds = apart(configured, measure, given, apart(configured, warm_adapter, given))
    print(f"{'Turned off':24}{'Rollout':>9}{'Update':>9}{'Step':>9}")
    for kernel, (rollout, update) in seconds.items():
        print(
            f"{kernel:24}{rollout:8.1f}s{update:8.1f}s{(rollout + update) / sum(seconds[ALL_ON]) - 1:+9.1%}"
        )


if __name__ == "__main__":
    main()
