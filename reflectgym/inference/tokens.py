"""The token ids that a model read and sampled, a turn at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

DEFAULT_ADAPTER = "default"


@dataclass
class Segment:
    """One turn of one adapter."""

    context: list[int]
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    step: int = 0
    adapter: str = DEFAULT_ADAPTER
    cut: bool = False  # it ran out of tokens before it ended


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    trained: list[int]  # the positions that get a loss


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
    trained = [len(turn.context) + index for turn in chain for index in range(len(turn.sampled))]
    return TokenSequence(chain[-1].context + chain[-1].sampled, trained)


def _continues(segment: Segment, earlier: Segment) -> bool:
    ids = earlier.context + earlier.sampled
    return segment.adapter == earlier.adapter and segment.context[: len(ids)] == ids
