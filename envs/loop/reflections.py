"""The reflections of scripted play: a true verdict, what the result gave, and what is still missing."""

from collections.abc import Sequence

from reflectgym.actions import NEXT_MOVES, VERDICTS, Action, Call, Reflection
from reflectgym.envs.loop.family import TaskFamily
from reflectgym.envs.loop.toolbox import NO_NEW_TOOLS
from reflectgym.episode import CallResult, Status
from reflectgym.rewards.needs import repeats
from reflectgym.rewards.reflection import follows, suitable_moves, true_verdicts
from reflectgym.tools.corpus.reader import NO_RESULTS

STILL_NEED = "I still need"
_FAILURES = {
    Status.MALFORMED: "The call could not be read.",
    Status.UNKNOWN_TOOL: "There is no such tool.",
    Status.BAD_ARGUMENTS: "The arguments don't fit the tool.",
    Status.FAILED: "The tool refused the arguments.",
    Status.CRASHED: "The tool crashed.",
    Status.TIMEOUT: "The tool timed out.",
    Status.RATE_LIMITED: "The tool is busy.",
    Status.UNAVAILABLE: "The tool is unavailable.",
}


def true_reflection(
    family: TaskFamily, calls: Sequence[Call], answer: str | None, is_complete: bool
) -> Reflection:
    """Reflect on the last step, before these calls or this answer. `is_complete` says if no need is open."""
    results, action = family.episode.steps[-1].results, Action("", calls=tuple(calls), answer=answer)
    followed = [move for move in NEXT_MOVES if follows(move, results, action)]
    suitable = [move for move in followed if move in suitable_moves(results)]
    if calls:
        missing = f"{STILL_NEED} {family.sought_by(calls[0])}."
    else:
        missing = "Nothing is missing." if is_complete else "I can't find the rest."
    verdict = true_verdict(results)
    return Reflection(verdict, (suitable or followed)[0], f"{_what_it_gave(family, verdict)} {missing}")


def true_verdict(results: Sequence[CallResult]) -> str:
    """The verdict that scripted play gives. What the labels can't judge is useful, unless it is empty."""
    verdicts = sorted(true_verdicts(results), key=VERDICTS.index)
    return verdicts[-1 if all(map(_is_empty, results)) else 0]


def _is_empty(result: CallResult) -> bool:
    return not result.text.strip() or result.text.startswith((NO_RESULTS, NO_NEW_TOOLS))


def _what_it_gave(family: TaskFamily, verdict: str) -> str:
    results = family.episode.steps[-1].results
    if verdict == "error":
        return next(_FAILURES[result.status] for result in results if result.status != Status.OK)
    if verdict == "useful":
        helpful = [result for result in results if result.met] or results
        return f"It gives {' and '.join(map(family.found_in, helpful))}."
    result = results[0]
    if repeats(result, family.episode.turn_results[: -len(results)]):
        return "I made this call before."
    if _is_empty(result):
        return "It gives nothing."
    return f"It only gives {family.found_in(result)}."
