"""Arguments fit the schema, and are accepted values or bring the evidence."""

from reflectgym.episode import CallResult, Episode, Status
from reflectgym.rewards.needs import progress_score


def parameters_reward(episode: Episode) -> float | None:
    """Needs met, less calls with wrong arguments. It is None where calls have no labels."""
    return progress_score(episode, _wrong_arguments)


def _wrong_arguments(result: CallResult, tool_fits: bool) -> bool:
    invalid = result.status in (Status.MALFORMED, Status.BAD_ARGUMENTS)
    return invalid or (tool_fits and result.status != Status.UNAVAILABLE)
