"""What `tool_match` and `parameters` share: needs met earn credit, and only clear mistakes are charged."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

from reflectgym.episode import CallResult, Episode, Status
from reflectgym.rewards.charges import charge
from reflectgym.rewards.format import has_answer

_PASSING = (Status.TIMEOUT, Status.RATE_LIMITED)


class Waste(Enum):
    """Why a call met no need."""

    MISS = auto()
    """It was a valid new try at an open need. It is free, or RL would learn to stop trying."""
    NO_SUCH_TOOL = auto()
    BAD_ARGUMENTS = auto()
    REPEAT = auto()
    NEEDLESS = auto()
    """No need was open for it."""


def wasted_calls(episode: Episode) -> Iterator[tuple[CallResult, Waste]]:
    """Each wasted call with its cause. An action may hold one miss for each need that it leaves open."""
    needs, earlier = episode.task.needs, list[CallResult]()
    turn, still_open = -1, 0
    for step in episode.steps:
        if step.turn != turn:  # what the user asks again is no repeat
            turn, earlier = step.turn, []
            still_open = sum(need.turn == turn for need in needs or ())
        still_open -= sum(len(result.met) for result in step.results)
        tries = len(step.results) if needs is None else still_open
        for result in step.results:
            if result.wasted:
                waste = _mistake(result, earlier) or (Waste.MISS if tries > 0 else Waste.NEEDLESS)
                tries -= waste is Waste.MISS
                yield result, waste
            earlier.append(result)


def repeats(result: CallResult, earlier: Sequence[CallResult]) -> bool:
    """Whether the call was made before. Trying again after a fault or a time-out is no repeat."""
    return any(
        other.call == result.call and not other.fault and other.status not in _PASSING for other in earlier
    )


def progress_score(episode: Episode, progress: float, mistakes: int) -> float | None:
    """The share of the needs that `progress` stands for, less the charge for the mistakes.

    A task that needs no call is done when it is answered. Where calls have no labels, only charges apply.
    """
    needs = episode.task.needs
    if needs is None:
        return -charge(mistakes) if mistakes else None
    return (progress / len(needs) if needs else has_answer(episode)) - charge(mistakes)


def _mistake(result: CallResult, earlier: Sequence[CallResult]) -> Waste | None:
    if result.status in (Status.UNKNOWN_TOOL, Status.UNAVAILABLE):
        return Waste.NO_SUCH_TOOL
    if result.status in (Status.MALFORMED, Status.BAD_ARGUMENTS):
        return Waste.BAD_ARGUMENTS
    return Waste.REPEAT if repeats(result, earlier) else None
