"""What a policy returns: the episode, and the exact token ids that it read and sampled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode, Task
from reflectgym.errors import ReflectGymError, ServiceError


@dataclass
class Segment:
    """One turn of one adapter."""

    context: list[int]
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    step: int = 0
    adapter: str = "default"
    cut: bool = False  # it ran out of tokens before it ended


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    trained: list[int]  # the positions that get a loss


@dataclass
class Rollout:
    episode: Episode
    segments: list[Segment] = field(default_factory=list)

    def sequence(self) -> TokenSequence:
        """Merge the turns of a growing transcript. What follows the last action is left out."""
        ids: list[int] = []
        trained: list[int] = []
        for segment in self.segments:
            if segment.context[: len(ids)] != ids or segment.adapter != self.segments[0].adapter:
                raise ValueError("Only one adapter's turns over a growing transcript merge into a sequence.")
            ids = segment.context + segment.sampled
            trained += range(len(segment.context), len(ids))
        return TokenSequence(ids, trained)


class Policy(Protocol):
    def play(
        self, env: ToolEnv, tasks: Sequence[Task], seed: int, on_done: Callable[[], object] = ...
    ) -> list[Rollout]:
        """One rollout for each task, in order. A task may be listed more than once."""
        ...

    def describe(self) -> dict[str, Any]:
        """The policy's part of a result's protocol."""
        ...


@contextmanager
def recording_errors(episode: Episode) -> Iterator[None]:
    """One broken episode is recorded and the rest go on. A broken reward or setting stops the run."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ReflectGymError) and not isinstance(error, ServiceError):
            raise
        episode.error = f"{type(error).__name__}: {error}"
