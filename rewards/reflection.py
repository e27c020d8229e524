"""The verdict is what really happened, `next` suits it, and the action does what `next` said."""

from collections.abc import Sequence
from itertools import pairwise

from reflectgym.actions import NEXT_MOVES, Action
from reflectgym.episode import CallResult, Due, Episode, Need, Status, Step
from reflectgym.rewards.charges import charge

CHECKS = 3  # verdict, next, follow-through: saying nothing fails them all

# `finish` always suits. Giving up costs elsewhere; costing here too would pay for a needless last call.
SUITABLE_MOVES = {
    Status.OK: {"continue", "fix_arguments", "switch_tool"},  # a useless result
    Status.MALFORMED: {"fix_arguments"},
    Status.UNKNOWN_TOOL: {"switch_tool"},
    Status.BAD_ARGUMENTS: {"fix_arguments", "switch_tool"},
    Status.FAILED: {"fix_arguments", "switch_tool"},
    Status.CRASHED: {"fix_arguments", "switch_tool"},
    Status.TIMEOUT: {"retry", "switch_tool", "continue"},
    Status.RATE_LIMITED: {"retry", "switch_tool", "continue"},
    Status.UNAVAILABLE: {"switch_tool"},
}


def reflection_reward(episode: Episode) -> float | None:
    """Credit for each met need that is judged useful and for a true review of an answer that ends right.

    Faults are charged. A miss that is judged truly earns nothing, or missing on purpose would pay.
    The reward is None with reflection off.
    """
    if episode.reflection == "off":
        return None
    earned = faults = 0
    for previous, step in pairwise(episode.steps):
        reflection = step.action.reflection
        if step.due == Due.REFLECTION:
            faults += _reflection_faults(previous.results, step, episode.task.needs or ())
            if reflection and reflection.verdict == "useful":
                earned += sum(len(result.met) for result in previous.results)
        elif step.due == Due.REVIEW:
            faults += (review_faults := _review_faults(previous, step.action))
            # If "wrong" earned credit without a correction, a first answer would be thrown away to get it.
            earned += not review_faults and bool((episode.answered[-1].grade or {}).get("success", True))
    needs = len(episode.task.needs or ()) if episode.reflection in ("step", "both") else 0
    return earned / max(1, needs + (episode.reflection in ("final", "both"))) - charge(faults)


def true_verdicts(results: Sequence[CallResult]) -> set[str]:
    """One verdict is true of a step, unless all of it is neutral. So an extra call can't make two true."""
    if any(result.met for result in results):
        return {"useful"}
    if any(result.status != Status.OK for result in results):
        return {"error"}
    return {"useful", "useless"} if all(result.neutral for result in results) else {"useless"}


def suitable_moves(results: Sequence[CallResult]) -> set[str]:
    """The values of `next` that suit these results."""
    moves = {"finish"}
    for result in [result for result in results if not result.neutral] or results:
        if result.met:
            moves.add("continue")
        elif result.fault and result.status == Status.OK:
            moves.update(NEXT_MOVES)  # the policy can't tell this fault from an ordinary result
        else:
            moves.update(SUITABLE_MOVES[result.status])
    return moves


def _reflection_faults(results: Sequence[CallResult], step: Step, needs: Sequence[Need]) -> int:
    reflection = step.action.reflection
    if reflection is None:
        return CHECKS
    untrue = reflection.verdict not in true_verdicts(results)
    # A task may need one call twice. Either word then suits making it again.
    needed_again = follows("retry", results, step.action) and _was_needed(step, needs)
    if needed_again and reflection.next in ("continue", "retry") and any(result.met for result in results):
        return int(untrue)
    unsuitable = reflection.next not in suitable_moves(results)
    return untrue + unsuitable + (not follows(reflection.next, results, step.action))


def _was_needed(step: Step, needs: Sequence[Need]) -> bool:
    """A fault keeps the second call from meeting its need, so then the labels decide."""
    again = step.results[0]
    times = sum(need.call == again.call and need.turn == step.turn for need in needs)
    return bool(again.met) or (bool(again.fault) and times > 1)


def follows(move: str | None, results: Sequence[CallResult], action: Action) -> bool:
    """Whether the action does what its reflection's `next` said."""
    if move == "finish" or not action.calls:
        return move == "finish" and action.answer is not None
    call, earlier = action.calls[0], [result.call for result in results]
    repeats = call in earlier
    same_tool = any(call.name == other.name or other.problem for other in earlier)
    return {
        "continue": not repeats,
        "retry": repeats,
        "fix_arguments": same_tool and not repeats,
        "switch_tool": any(call.name != other.name for other in earlier) and not repeats,
    }.get(move or "", False)


def _review_faults(answered: Step, action: Action) -> int:
    if action.reflection is None:
        return CHECKS
    if not answered.grade:
        return 0  # with no gold answer, either verdict may be true
    return action.reflection.verdict != ("right" if answered.grade["success"] else "wrong")
