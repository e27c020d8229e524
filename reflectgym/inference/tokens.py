"""The token ids that a model read and sampled, a turn at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

DEFAULT_ADAPTER = "default"


@dataclass
class Segment:
    """One turn of one adapter."""

    context: list[int]
    """The ids that the model read."""
    sampled: list[int] = field(default_factory=list)
    """The ids that it wrote, with the stop token if there was one."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probability of each sampled id, at the temperature that it was sampled at."""
    step: int = 0
    """The index of the episode's step that this turn belongs to."""
    adapter: str = DEFAULT_ADAPTER
    """The adapter that wrote it."""
    cut: bool = False
    """Whether it ran out of tokens before it ended."""


@dataclass(frozen=True)
class TokenSequence:
    """A transcript as the loss sees it."""

    ids: list[int]
    """The ids that were read and written, in order."""
    trained: list[int]
    """The positions that get a loss."""
    weights: list[float] | None = None
    """The weight of each trained position in a supervised loss. None weighs them alike."""


STAND_IN = TokenSequence([0, 0], [1])  # for a rank that has nothing to score


def chains(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Group turns so that each of a group continues the one before it, under the same adapter."""
    groups: list[list[Segment]] = []
    for segment in segments:
        group = next((group for group in groups if _continues(segment, group[-1])), None)
        if group is None:
            groups.append([segment])
        else:
            group.append(segment)
    return groups


def merged(chain: Sequence[Segment]) -> TokenSequence:
    """Join a chain of turns into one sequence, in which the sampled ids are trained."""
    trained = [len(turn.context) + index for turn in chain for index in range(len(turn.sampled))]
    return TokenSequence(chain[-1].context + chain[-1].sampled, trained)


def _continues(segment: Segment, earlier: Segment) -> bool:
    ids = earlier.context + earlier.sampled
    return segment.adapter == earlier.adapter and segment.context[: len(ids)] == ids
