"""What a finished episode shows about tool use, each from 0 to 1. What doesn't apply is left out."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from reflectgym.episode import Due, Episode, Status
from reflectgym.rewards.needs import repeats
from reflectgym.rewards.reflection import true_verdicts


def measure(episode: Episode) -> dict[str, float]:
    """The metrics of tool use that apply to this episode."""
    results, needs = episode.results, episode.task.needs
    ran = [result for result in results if result.status not in (Status.MALFORMED, Status.UNKNOWN_TOOL)]
    samples: dict[str, Sequence[float]] = {
        "needs_met": [index in episode.met for index in range(len(needs or ()))],
        "tool_call_rate": [bool(ran)],
        "wasted_call_rate": [result.wasted for result in results],
        "repeated_call_rate": list(_repeats(episode)),
        "recovery_rate": list(_recoveries(episode)),
    }
    return {name: sum(values) / len(values) for name, values in samples.items() if values}


def judged_verdicts(episode: Episode) -> Iterator[tuple[int, str, bool]]:
    """(the step's index, the truth, whether the policy said it), wherever one verdict was due and true."""
    for index, (previous, step) in enumerate(pairwise(episode.steps), 1):
        truths = true_verdicts(previous.results) if step.due == Due.REFLECTION else set()
        if step.due == Due.REVIEW and previous.grade:
            truths = {"right" if previous.grade["success"] else "wrong"}
        if len(truths) == 1:
            truth = truths.pop()
            reflection = step.action.reflection
            yield index, truth, reflection is not None and reflection.verdict == truth


def _repeats(episode: Episode) -> Iterator[bool]:
    for _, steps in groupby(episode.steps, lambda step: step.turn):
        results = [result for step in steps for result in step.results]
        yield from (repeats(result, results[:index]) for index, result in enumerate(results))


def _recoveries(episode: Episode) -> Iterator[bool]:
    """For each fault on a tool that an open need allowed: was such a need met afterwards?"""
    results, needs = episode.results, episode.task.needs
    turns = [step.turn for step in episode.steps for _ in step.results]
    met: set[int] = set()
    for position, (result, turn) in enumerate(zip(results, turns, strict=True)):
        met.update(result.met)
        later = results[position + 1 :]
        if result.fault and needs is None:
            yield any(other.neutral for other in later)
        elif result.fault and needs:
            allowed = (
                i for i, need in enumerate(needs) if need.turn == turn and need.allows(result.call.name)
            )
            blocked = set(allowed) - met
            if blocked:
                yield any(blocked.intersection(other.met) for other in later)
