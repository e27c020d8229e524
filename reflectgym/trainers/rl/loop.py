"""The RL stage of a run: which tasks it plays, and what it logs, saves and warns of."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import mean

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import Estimator
from reflectgym.envs import ToolEnv
from reflectgym.episode import Task
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.scores import reward_parts, scored
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference.models import save_adapter
from reflectgym.io.cache import stable_number
from reflectgym.io.files import recover_json_lines
from reflectgym.policies import Policy
from reflectgym.policies.local import LocalPolicy
from reflectgym.progress import progress, warn
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.health import Health
from reflectgym.trainers.rl.trainer import EpisodeTrainer, StepReport
from reflectgym.trainers.settings import TrainSettings
from reflectgym.trainers.snapshots import Snapshots


def schedule_tasks(tasks: Sequence[Task], count: int, seed: int, last: Sequence[Task] = ()) -> list[Task]:
    """Order the tasks of a run, in shuffled passes over all of them.

    Args:
        tasks: The train tasks.
        count: How many tasks the run plays.
        seed: The seed of the shuffles.
        last: Tasks that end the first pass, because the warm start showed their answers.

    Returns:
        `count` tasks.
    """
    generator = random.Random(stable_number(seed, "schedule"))
    schedule: list[Task] = []
    shown = {id(task) for task in last}
    while len(schedule) < count:
        schedule += sorted(generator.sample(list(tasks), len(tasks)), key=lambda task: id(task) in shown)
        shown = set()
    return schedule[:count]


def train_rl(
    policy: LocalPolicy,
    env: ToolEnv,
    schedule: Sequence[Task],
    settings: TrainSettings,
    algo: GRPO,
    seed: int,
    tracker: Tracker,
    estimator: Estimator | None = None,
    player: Callable[[LocalPolicy], Policy] | None = None,
    validation: Evaluator | None = None,
) -> None:
    """Train a policy's adapters with RL, in place.

    It goes on from whatever RL the tracker's folder has saved, so each run needs a folder of its own.

    Args:
        policy: The policy, whose model has the adapters to train.
        env: The environment.
        schedule: The tasks of every step, in order.
        settings: The `train.KEY=` settings.
        algo: The algorithm.
        seed: The seed of sampling.
        tracker: Where metrics, checkpoints and snapshots go.
        estimator: Computes a group's advantages. By default it is the algorithm's.
        player: Builds the agent that plays from the sampling model. By default the model plays itself.
        validation: Scores each saved step. The best is kept as `checkpoints/best`.

    Raises:
        ServiceError: Too many of a step's episodes failed.
    """
    checkpoints = tracker.run.checkpoints
    health = Health(settings.steps, settings.episodes_per_step, env.metric)
    snapshots = Snapshots(tracker.saves, "rl")
    saved = snapshots.last.notes if snapshots.last else {"tasks": 0, "tokens": 0, "best": -math.inf}
    steps_done = snapshots.last.step // settings.updates_per_step if snapshots.last else 0
    episodes_shown, best = saved["tasks"] * settings.group_size, saved["best"]
    for step, earlier in tracker.logged("rl").items():
        if step <= steps_done:
            health.warnings(earlier)
    for name in ("errors.jsonl", "warnings.jsonl"):
        if rows := recover_json_lines(tracker.run.path / name):
            tracker.run.write(name, (row for row in rows if row["step"] <= steps_done))

    def save(step: int) -> None:
        nonlocal best
        save_adapter(policy.model, checkpoints / f"step-{step}")
        if validation:
            scores = validation.evaluate(policy, seed, "Validating").results["metrics"]
            tracker.log("validation", step, scores)
            if scores[env.metric] > best:
                best = scores[env.metric]
                save_adapter(policy.model, checkpoints / "best")

    def report(done: StepReport) -> None:
        nonlocal episodes_shown
        metrics = {**_episode_metrics(done), **done.metrics}
        tracker.log("rl", done.step, metrics)
        detail = f"return {metrics['return']:.2f}, success {metrics['success']:.2f}"
        advance(metrics["episodes"] - episodes_shown, detail)
        episodes_shown = int(metrics["episodes"])
        if done.step % settings.save_every == 0 or (validation and batches.is_spent):
            save(done.step)
        if failed := [rollout.episode for rollout in done.rollouts if rollout.episode.error]:
            rows = ({"step": done.step, "task_id": one.task.id, "error": one.error} for one in failed)
            tracker.run.append("errors.jsonl", rows)
            warn(
                f"Step {done.step} left out {len(failed)} failed episodes. The first error: {failed[0].error}"
            )
        for message in health.warnings(metrics):
            tracker.run.append("warnings.jsonl", [{"step": done.step, "message": message}])
            warn(message)

    with progress(f"{algo.name.upper()} episodes", len(schedule) * settings.group_size) as advance:
        trainer = EpisodeTrainer(
            policy, env, schedule, settings, algo, seed, str(checkpoints), report, estimator, player
        )
        batches = trainer.batches
        batches.tasks_played, batches.tokens_sampled = int(saved["tasks"]), int(saved["tokens"])
        advance(episodes_shown)

        def notes() -> dict[str, float]:
            return {"tasks": batches.tasks_played, "tokens": batches.tokens_sampled, "best": best}

        try:
            train_quietly(trainer, snapshots, settings.updates_per_step, notes)
        except KeyboardInterrupt:
            if not trainer.is_fsdp_enabled:  # gathering its shards would need every rank
                save_adapter(policy.model, checkpoints / "stopped")
            raise


def _episode_metrics(done: StepReport) -> dict[str, float]:
    episodes = scored([rollout.episode for rollout in done.rollouts])
    return {
        "return": mean(episode.total_reward for episode in episodes),
        **{name: mean(values) for name, values in to_columns(e.metrics for e in episodes).items()},
        **{f"reward/{name}": value for name, value in reward_parts(episodes).items()},
        "steps_per_episode": mean(len(episode.steps) for episode in episodes),
        "errors": len(done.rollouts) - len(episodes),
    }
