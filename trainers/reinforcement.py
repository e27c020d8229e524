"""The RL stage of a run: which tasks it plays, and what it logs, saves and warns of."""

import random
from collections.abc import Callable, Sequence
from statistics import mean

from reflectgym.cache import stable_number
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.evaluation.scores import reward_parts, scored
from reflectgym.evaluation.statistics import to_columns
from reflectgym.evaluation.tracking import Tracker
from reflectgym.policies import Policy
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.models import save_adapter
from reflectgym.progress import progress, warn
from reflectgym.trainers.advantages import Estimator, grpo
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.grpo import EpisodeTrainer, StepReport
from reflectgym.trainers.settings import AlgoSettings, TrainSettings

STEPS_WITHOUT_A_CALL = 3


def schedule_tasks(tasks: Sequence[Task], count: int, seed: int, last: Sequence[Task] = ()) -> list[Task]:
    """Shuffled passes over the tasks. The first ends with `last`, whose answers the warm start showed."""
    generator = random.Random(stable_number(seed, "schedule"))
    schedule: list[Task] = []
    shown = {id(task) for task in last}
    while len(schedule) < count:
        schedule += sorted(generator.sample(list(tasks), len(tasks)), key=lambda task: id(task) in shown)
        shown = set()
    return schedule[:count]


def reinforce(
    policy: LocalPolicy,
    env: ToolEnv,
    schedule: Sequence[Task],
    settings: TrainSettings,
    algo: AlgoSettings,
    seed: int,
    tracker: Tracker,
    estimator: Estimator = grpo,
    player: Callable[[LocalPolicy], Policy] | None = None,
) -> None:
    checkpoints = tracker.run.checkpoints
    steps_without_a_call = 0

    def report(done: StepReport) -> None:
        nonlocal steps_without_a_call
        metrics = {
            **_episode_metrics(done),
            **done.metrics,
            "episodes": done.step * settings.episodes_per_step,
        }
        tracker.log("rl", done.step, metrics)
        advance(1, f"return {metrics['return']:.2f}, success {metrics['success']:.2f}")
        if done.step % settings.save_every == 0:
            save_adapter(policy, checkpoints / f"step-{done.step}")
        if failed := [rollout.episode for rollout in done.rollouts if rollout.episode.error]:
            tracker.run.append("errors.jsonl", ({"task_id": e.task.id, "error": e.error} for e in failed))
            warn(
                f"Step {done.step} left out {len(failed)} failed episodes. The first error: {failed[0].error}"
            )
        steps_without_a_call = 0 if metrics["tool_call_rate"] else steps_without_a_call + 1
        if steps_without_a_call == min(STEPS_WITHOUT_A_CALL, settings.steps):
            warn(
                "The policy makes no tool calls, so RL can't reward any. "
                "Raise warmup.episodes, or try another model."
            )

    with progress("GRPO", settings.steps) as advance:
        train_quietly(
            EpisodeTrainer(
                policy, env, schedule, settings, algo, seed, str(checkpoints), report, estimator, player
            )
        )


def _episode_metrics(done: StepReport) -> dict[str, float]:
    episodes = scored([rollout.episode for rollout in done.rollouts])
    return {
        "return": mean(episode.total_reward for episode in episodes),
        **{name: mean(values) for name, values in to_columns(e.metrics for e in episodes).items()},
        **{f"reward/{name}": value for name, value in reward_parts(episodes).items()},
        "steps_per_episode": mean(len(episode.steps) for episode in episodes),
        "errors": len(done.rollouts) - len(episodes),
    }
