"""What a policy returns: the episode, and the exact token ids that it read and sampled."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.family import is_graded
from reflectgym.episode import Episode, Task
from reflectgym.errors import ReflectGymError, ServiceError
from reflectgym.inference import ranks
from reflectgym.inference.tokens import Segment, TokenSequence, chains, merged
from reflectgym.masking import mask_message

RETRY_PAUSES = (0.2, 2.0)  # seconds before each further try of the episodes that failed


@dataclass
class Rollout:
    """An episode, with the token ids behind its actions."""

    episode: Episode
    """What happened, as text and rewards."""
    segments: list[Segment] = field(default_factory=list)
    """The model's turns, in order. A scripted policy has none."""
    shared_steps: int = 0
    """How many of its first steps it took over from the rollout that it branched from."""
    info: dict[str, Any] = field(default_factory=dict)
    """What an algorithm's `rollout` notes for its other hooks."""

    @property
    def new_segments(self) -> list[Segment]:
        """The turns that were sampled for this rollout."""
        return [segment for segment in self.segments if segment.step >= self.shared_steps]

    def sequence(self) -> TokenSequence:
        """Join one adapter's turns over a growing transcript. What follows the last action is left out."""
        if not self.segments:
            return TokenSequence([], [])
        (chain,) = chains(self.segments)
        return merged(chain)


class RolloutStore:
    """The rollouts that are finished, by their task's place in the list."""

    def __init__(self) -> None:
        self.done: dict[int, Rollout] = {}

    def add(self, index: int, rollout: Rollout) -> None:
        """Keep the rollout of the task at this index."""
        self.done[index] = rollout

    def left(self, tasks: Sequence[Task]) -> list[int]:
        """The indices of the tasks that have no rollout yet."""
        return [index for index in range(len(tasks)) if index not in self.done]

    def in_order(self) -> list[Rollout]:
        """The rollouts, in the order of their tasks."""
        return [self.done[index] for index in sorted(self.done)]


class Policy(Protocol):
    """Whatever chooses actions."""

    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """Play an episode of each task.

        Args:
            env: The environment.
            tasks: The tasks. One may be listed more than once.
            seed: The seed of the policy's random choices.
            store: Rollouts that are not played again. Each new one is added as it ends.

        Returns:
            A rollout for each task, in order.
        """
        ...

    def describe(self) -> dict[str, Any]:
        """Describe the policy.

        Returns:
            The policy's part of a result's protocol, as JSON values.
        """
        ...


def play_with_retries(
    policy: Policy, env: ToolEnv, tasks: Sequence[Task], seed: int, store: RolloutStore | None = None
) -> list[Rollout]:
    """Play the tasks, and play again those that failed through no fault of the policy.

    An episode keeps its seed, so a further try is no second chance at the task.
    """
    store, scores_at_the_end = store or RolloutStore(), not env.rubric.is_deferred

    def play(waiting: Sequence[int]) -> list[Rollout]:
        with env.rubric.deferred():
            rollouts = policy.play(env, tasks, seed, store)
        if scores_at_the_end:
            _add_batched_rewards(env, [rollouts[index].episode for index in waiting])
        return rollouts

    rollouts = play(range(len(tasks)))
    for pause in RETRY_PAUSES:
        if not (failed := [index for index, one in enumerate(rollouts) if one.episode.error]):
            break
        time.sleep(pause)
        store.done = {index: one for index, one in enumerate(rollouts) if not one.episode.error}
        rollouts = play(failed)
    return rollouts


def _add_batched_rewards(env: ToolEnv, episodes: Sequence[Episode]) -> None:
    """Every rank has the episodes. Only the first scores them, so that all hold the same rewards."""
    whole = [one for one in episodes if one.steps and not one.error and is_graded(one.task)]
    scores = ranks.from_first(env.rubric.final_scores(whole) if ranks.index() == 0 else [])
    for episode, rewards in zip(whole, scores, strict=True):
        if isinstance(rewards, ServiceError):
            episode.error = f"ServiceError: {rewards}"
        else:
            episode.steps[-1].rewards |= rewards


@contextmanager
def recording_errors(session: ToolEnv) -> Iterator[None]:
    """Record an error in its episode, so that the rest go on. A broken reward or setting stops the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ReflectGymError) and not isinstance(error, ServiceError):
            raise
        session.episode.error = mask_message(f"{type(error).__name__}: {error}")
    finally:
        session.close()
