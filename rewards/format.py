"""Actions follow the grammar, with a thought, and with a reflection where one is due."""

from reflectgym.episode import Due, Episode, Step


def format_reward(episode: Episode) -> float:
    """1 for an episode that keeps the grammar, halved for each fault."""
    if not episode.steps:
        return 0.0
    return 0.5 ** sum(format_faults(step) for step in episode.steps)


def format_faults(step: Step) -> int:
    """The number of faults in one step's action."""
    action = step.action
    needs_thought = step.due != Due.REVIEW
    return (
        len(action.problems)
        + sum(call.problem is not None for call in action.calls)
        + (needs_thought and not any(character.isalnum() for character in action.thought))
        + (step.due == Due.REFLECTION and action.reflection is None)
    )
