"""Arguments fit the schema, and are accepted values or bring the evidence."""

from reflectgym.episode import Episode
from reflectgym.rewards.needs import Waste, progress_score, wasted_calls


def parameters_reward(episode: Episode) -> float | None:
    """The share of needs met, less a charge for invalid arguments and repeated calls."""
    mistakes = sum(waste in (Waste.BAD_ARGUMENTS, Waste.REPEAT) for _, waste in wasted_calls(episode))
    return progress_score(episode, len(episode.met), mistakes)
