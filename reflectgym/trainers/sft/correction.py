"""On-policy correction: the policy plays, and each state that it reaches is trained toward its label."""

import math
from collections.abc import Sequence
from statistics import fmean

from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.labels import Label, label_of
from reflectgym.episode import Episode, Task
from reflectgym.errors import ServiceError
from reflectgym.evaluation.scores import scored
from reflectgym.evaluation.statistics import to_columns
from reflectgym.inference import ranks
from reflectgym.io.cache import stable_number
from reflectgym.policies import Rollout
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.rollout import play_with_retries
from reflectgym.progress import note, warn
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import trained_weights
from reflectgym.trainers.settings import CorrectionSettings
from reflectgym.trainers.sft.examples import Example, balancing_weights, example
from reflectgym.trainers.sft.trainer import train_sft
from reflectgym.trainers.snapshots import Snapshots

PHASE = "correction"
MOST_ERRORS = 0.1  # the share of a round's episodes that may fail


def correct(
    policy: LocalPolicy,
    env: ToolEnv,
    tasks: Sequence[Task],
    settings: CorrectionSettings,
    seed: int,
    tracker: Tracker,
    gradient_checkpointing: bool = False,
) -> None:
    """Train a policy's LoRA in place, in rounds of playing and then learning the labels, as DAgger does.

    Args:
        policy: The policy, whose model has a LoRA.
        env: The environment.
        tasks: The train tasks to play, in order.
        settings: The `correction.KEY=` settings.
        seed: The seed of sampling and of the examples' order.
        tracker: Where metrics and snapshots go.
        gradient_checkpointing: Whether to compute activations again in the backward pass.

    Raises:
        ServiceError: Too many of a round's episodes failed.
    """
    size = math.ceil(len(tasks) / settings.rounds)
    updates = settings.epochs * math.ceil(size / settings.batch_size)
    for index, start in enumerate(range(0, len(tasks), size)):
        name, own_seed = f"{PHASE}_{index + 1}", stable_number(seed, PHASE, index) % 2**31
        if (saved := Snapshots(tracker.saves, name).last) and saved.is_final:
            saved.restore(trained_weights(policy.model))
            continue
        played = tasks[start : start + size]
        note(f"Correction, round {index + 1}: playing {len(played)} tasks.")
        rollouts, labels = play_labelled(policy.at_temperature(settings.temperature), env, played, own_seed)
        episodes = _checked([rollout.episode for rollout in rollouts])
        metrics = to_columns(episode.metrics for episode in episodes)
        tracker.log(f"{PHASE}_play", index + 1, {name: fmean(values) for name, values in metrics.items()})
        if examples := _examples(policy, rollouts, labels):
            train_sft(
                policy.model,
                examples,
                settings,
                own_seed,
                tracker,
                PHASE,
                gradient_checkpointing,
                snapshot=name,
                steps_before=index * updates,
            )


def play_labelled(
    policy: LocalPolicy, env: ToolEnv, tasks: Sequence[Task], seed: int
) -> tuple[list[Rollout], list[list[Label]]]:
    """Play the tasks, and label each state as it is reached, so that no tool has to run twice."""
    # Each episode is kept beside its labels, so that no other can take its id.
    seen: dict[int, tuple[Episode, list[Label]]] = {}

    def label(session: ToolEnv) -> None:
        seen.setdefault(id(session.episode), (session.episode, []))[1].append(label_of(session))

    with env.rubric.deferred():  # no return is read here
        rollouts = play_with_retries(policy.observed_by(label), env, tasks, seed)
    own = [(index, seen[id(one.episode)][1]) for index, one in enumerate(rollouts) if id(one.episode) in seen]
    labels = dict(ranks.gathered(own))
    return rollouts, [
        [] if one.episode.error else labels.get(index, []) for index, one in enumerate(rollouts)
    ]


def _checked(episodes: Sequence[Episode]) -> list[Episode]:
    if errors := [episode.error for episode in episodes if episode.error]:
        message = f"{len(errors)} of {len(episodes)} episodes of correction failed on every try"
        if len(errors) > MOST_ERRORS * len(episodes):
            raise ServiceError(f"{message}, so training stops. The first error: {errors[0]}")
        warn(f"{message}, and are left out. The first error: {errors[0]}")
    return scored(episodes)


def _examples(
    policy: LocalPolicy, rollouts: Sequence[Rollout], labels: Sequence[list[Label]]
) -> list[Example]:
    weights = balancing_weights(labels)
    made = (
        example(policy.chat, [segment.context for segment in rollout.segments], own, weights)
        for rollout, own in zip(rollouts, labels, strict=True)
        if own
    )
    fitting = ([one for one in sequences if len(one.ids) <= policy.max_tokens] for sequences in made)
    return [sequences for sequences in fitting if sequences]
