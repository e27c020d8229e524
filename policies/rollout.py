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
    episode: Episode
    segments: list[Segment] = field(default_factory=list)

    def sequence(self) -> TokenSequence:
        """For one adapter's turns over a growing transcript. What follows the last action is left out."""
        if not self.segments:
            return TokenSequence([], [])
        (chain,) = chains(self.segments)
        return merged(chain)


class RolloutStore:
    """The rollouts that are finished, by their task's place in the list."""

    def __init__(self) -> None:
        self.done: dict[int, Rollout] = {}

    def add(self, index: int, rollout: Rollout) -> None:
        self.done[index] = rollout

    def left(self, tasks: Sequence[Task]) -> list[int]:
        return [index for index in range(len(tasks)) if index not in self.done]

    def in_order(self) -> list[Rollout]:
        return [self.done[index] for index in sorted(self.done)]


class Policy(Protocol):
    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int, store: RolloutStore | None = None
    ) -> list[Rollout]:
        """One rollout for each task, in order. A task may be listed more than once.

        What the ledger holds is not played again, and each other rollout is added to it as it ends.
        """
        ...

    def describe(self) -> dict[str, Any]:
        """The policy's part of a result's protocol."""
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
    """One broken episode is recorded and the rest go on. A broken reward or setting stops the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ReflectGymError) and not isinstance(error, ServiceError):
            raise
        session.episode.error = mask_message(f"{type(error).__name__}: {error}")
    finally:
        session.close()
