"""The tools called fit the task's needs, in any order. Needless and unknown tools cost."""

from reflectgym.episode import CallResult, Episode, Status
from reflectgym.rewards.needs import progress_score


def tool_match_reward(episode: Episode) -> float | None:
    """Needs met, less calls of the wrong tool. It is None where calls have no labels."""
    return progress_score(episode, _wrong_tool)


def _wrong_tool(result: CallResult, tool_fits: bool) -> bool:
    return result.status == Status.UNAVAILABLE or (not tool_fits and result.status != Status.MALFORMED)
