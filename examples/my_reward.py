"""A reward is a pure function from the episode so far to a score from 0 to 1.

python train.py env=toolworld rewards.brevity.function=examples/my_reward.py:brevity
"""

from reflectgym import Episode

WORDS_ALLOWED = 30


def brevity(episode: Episode) -> float:
    """Halved for each thought that runs on. A mean over steps would pay for padding with short ones."""
    if not episode.steps:
        return 0.0
    return 0.5 ** sum(len(step.action.thought.split()) > WORDS_ALLOWED for step in episode.steps)
