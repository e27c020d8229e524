"""What a policy returns: the episode, and the exact token ids that it read and sampled."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode, Task
from reflectgym.errors import ReflectGymError, ServiceError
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
    store = store or RolloutStore()
    rollouts = policy.play(env, tasks, seed, store)
    for pause in RETRY_PAUSES:
        if not any(rollout.episode.error for rollout in rollouts):
            break
        time.sleep(pause)
        store.done = {index: one for index, one in enumerate(rollouts) if not one.episode.error}
        rollouts = policy.play(env, tasks, seed, store)
    return rollouts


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
