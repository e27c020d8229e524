"""Actions follow the grammar, with a thought, and with a reflection where one is due."""

from reflectgym.episode import Due, Episode, Step
from reflectgym.rewards.charges import charge


def format_reward(episode: Episode) -> float:
    """1 once the episode has an answer, less a charge for the faults of its actions."""
    return has_answer(episode) - charge(sum(map(format_faults, episode.steps)))


def has_answer(episode: Episode) -> bool:
    """A single turn is graded whatever it holds. It answers only with an answer or a readable call."""
    return any(
        step.action.answer is not None or any(call.problem is None for call in step.action.calls)
        for step in episode.answered
    )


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
