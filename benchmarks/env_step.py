"""Milliseconds for one step of the environment, its tools and its rewards, with no model.

python benchmarks/env_step.py [HOTPOTQA_DATA]

It replays demonstrations, so HotpotQA's episodes start with a search of the corpus, as a policy's do.
"""

import argparse
import statistics
import time

from reflectgym.envs import ToolEnv, make_env
from reflectgym.trainers.sft.demonstrations import demonstrations

EPISODES = 500


def measure(env: ToolEnv) -> str:
    """Replay demonstrations, and report the times of steps and resets."""
    steps, resets = [], []
    for shown in demonstrations(env, EPISODES, seed=0, mistakes=0.15, noise=0):
        started = time.perf_counter()
        env.reset(options={"task_id": shown.episode.task.id})
        resets.append(1000 * (time.perf_counter() - started))
        for step in shown.episode.steps:
            started = time.perf_counter()
            env.step(step.action.text)
            steps.append(1000 * (time.perf_counter() - started))
    slow = statistics.quantiles(steps, n=20)[-1]
    return (
        f"{len(steps)} steps, mean {statistics.fmean(steps):.2f} ms, 95th percentile {slow:.2f} ms; "
        f"reset {statistics.fmean(resets):.2f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("hotpotqa", nargs="?", help="by default, found as for env.data")
    data = parser.parse_args().hotpotqa
    print("ToolWorld:", measure(make_env("toolworld")))
    print("ToolWorld, fault rate 0.3:", measure(make_env("toolworld", faults={"rate": 0.3})))
    print("HotpotQA:", measure(make_env("hotpotqa", data=data)))
