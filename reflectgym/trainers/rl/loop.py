"""The RL stage of a run: what it logs, saves and warns of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mean

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.history import Schedule
from reflectgym.algorithms.registry import label_of
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import question_key
from reflectgym.episode import Task
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.scores import reward_parts, scored
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference.cpu.memory import return_freed_memory
from reflectgym.inference.models import save_weights
from reflectgym.io.files import recover_json_lines
from reflectgym.policies import Policy
from reflectgym.policies.local import LocalPolicy
from reflectgym.progress import progress, warn
from reflectgym.storage.run_folder import RL_PHASE
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.batches import Progress
from reflectgym.trainers.rl.groups import SavedGroups
from reflectgym.trainers.rl.health import Health
from reflectgym.trainers.rl.hooks import Loader, packed, unpacked
from reflectgym.trainers.rl.trainer import EpisodeTrainer, StepReport
from reflectgym.trainers.settings import TrainSettings
from reflectgym.trainers.snapshots import Snapshots


def train_rl(
    policy: LocalPolicy,
    env: ToolEnv,
    schedule: Schedule,
    settings: TrainSettings,
    algo: GRPO,
    seed: int,
    tracker: Tracker,
    player: Callable[[LocalPolicy], Policy] | None = None,
    validation: Evaluator | None = None,
    loader: Loader | None = None,
) -> Progress:
    """Train a policy with RL, in place.

    It goes on from whatever RL the tracker's folder has saved, so each run needs a folder of its own.

    Args:
        policy: The policy, whose model has the weights to train.
        env: The environment.
        schedule: The train tasks, in their default order.
        settings: The `train.KEY=` settings.
        algo: The algorithm.
        seed: The seed of sampling.
        tracker: Where metrics, checkpoints and snapshots go.
        player: Builds the agent that plays from the sampling model. By default the model plays itself.
        validation: Scores each saved step. The best is kept as `checkpoints/best`.
        loader: Loads another policy that the algorithm asks for.

    Returns:
        How many steps, tasks, episodes and tokens it took.

    Raises:
        ServiceError: Too many of a step's episodes failed.
    """
    run, checkpoints = tracker.run, tracker.run.checkpoints
    health = Health(settings.steps, settings.episodes_per_step, env.metric)
    snapshots = Snapshots(tracker.saves, RL_PHASE)
    steps_done = snapshots.last.step // settings.updates_per_step if snapshots.last else 0
    groups, best, tasks_shown = SavedGroups(run, settings.saved_groups, steps_done), -math.inf, 0
    for step, earlier in tracker.logged(RL_PHASE).items():
        if step <= steps_done:
            health.warnings(earlier)
    for name in ("errors.jsonl", "warnings.jsonl"):
        if rows := recover_json_lines(run.path / name):
            run.write(name, (row for row in rows if row["step"] <= steps_done))

    def save(step: int) -> None:
        nonlocal best
        save_weights(policy.model, checkpoints / f"step-{step}", policy.chat)
        if validation:
            scores = validation.evaluate(policy, seed, "Validating").results["metrics"]
            tracker.log("validation", step, scores)
            if scores[env.metric] > best:
                best = scores[env.metric]
                save_weights(policy.model, checkpoints / "best", policy.chat)

    def record_tasks(tasks: Sequence[Task]) -> None:
        run.record_trained((task.id, question_key(task)) for task in tasks)

    def report(done: StepReport) -> None:
        nonlocal tasks_shown
        metrics = {**_episode_metrics(done), **done.metrics}
        tracker.log(RL_PHASE, done.step, metrics)
        groups.offer(done.step, done.drawn)
        detail = f"return {metrics['return']:.2f}, success {metrics['success']:.2f}"
        advance((batches.done.tasks - tasks_shown) * settings.group_size, detail)
        tasks_shown = batches.done.tasks
        if done.step % settings.save_every == 0 or (validation and batches.is_spent):
            save(done.step)
        if failed := [rollout.episode for rollout in done.rollouts if rollout.episode.error]:
            rows = ({"step": done.step, "task_id": one.task.id, "error": one.error} for one in failed)
            run.append("errors.jsonl", rows)
            warn(
                f"Step {done.step} left out {len(failed)} failed episodes. The first error: {failed[0].error}"
            )
        for message in health.warnings(metrics):
            run.append("warnings.jsonl", [{"step": done.step, "message": message}])
            warn(message)

    with progress(
        f"{label_of(algo).upper()} episodes", settings.steps * settings.episodes_per_step
    ) as advance:
        trainer = EpisodeTrainer(
            policy, env, schedule, settings, algo, seed, str(checkpoints), report, player, loader
        )
        batches = trainer.batches
        batches.on_chosen = record_tasks
        if snapshots.last:
            saved = unpacked(snapshots.last.state)
            batches.restore(saved)
            best, tasks_shown = saved["best"], batches.done.tasks
            # A run that has been given more steps is no longer at its end.
            snapshots.last = replace(snapshots.last, is_final=batches.is_spent)
        advance(tasks_shown * settings.group_size)
        try:
            train_quietly(
                trainer,
                snapshots,
                settings.updates_per_step,
                lambda: packed({**batches.state(), "best": best}),
            )
            return_freed_memory()  # or the evaluation's cache would come on top of it
        except KeyboardInterrupt:
            if not trainer.is_fsdp_enabled:  # gathering its shards would need every rank
                save_weights(policy.model, checkpoints / "stopped", policy.chat)
            raise
    return batches.done


def _episode_metrics(done: StepReport) -> dict[str, float]:
    episodes = scored([rollout.episode for rollout in done.rollouts])
    return {
        "return": mean(episode.total_reward for episode in episodes),
        **{name: mean(values) for name, values in to_columns(e.metrics for e in episodes).items()},
        **{f"reward/{name}": value for name, value in reward_parts(episodes).items()},
        "steps_per_episode": mean(len(episode.steps) for episode in episodes),
        "errors": len(done.rollouts) - len(episodes),
    }
