"""The tools called fit the task's needs, in any order. Unknown tools and needless calls cost."""

from reflectgym.episode import Episode
from reflectgym.rewards.needs import Waste, progress_score, wasted_calls

FIRST_TRY = 0.5  # of one need's credit


def tool_match_reward(episode: Episode) -> float | None:
    """The share of needs met, less a charge for calls to missing tools and calls with no need open.

    Until a need is met, a first try with a fitting tool earns part of one. So trying beats giving up.
    """
    wasted = list(wasted_calls(episode))
    first = next((result for result, waste in wasted if waste is Waste.MISS), None)
    fits = first is not None and any(need.allows(first.call.name) for need in episode.task.needs or ())
    mistakes = sum(waste in (Waste.NO_SUCH_TOOL, Waste.NEEDLESS) for _, waste in wasted)
    return progress_score(episode, len(episode.met) or FIRST_TRY * fits, mistakes)
