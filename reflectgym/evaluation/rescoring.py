"""Scoring saved episodes again, step by step, with no model and no tools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from reflectgym.episode import Episode, Stop
from reflectgym.rewards import Rubric


class _NotSaved(dict[str, Any]):
    def _refuse(self, *_: Any) -> NoReturn:
        raise LookupError("task.extra is not saved with an episode, so this reward needs a new evaluation")

    __getitem__ = __contains__ = __iter__ = get = keys = values = items = _refuse


def rescored_all(episodes: Sequence[Episode], rubric: Rubric) -> list[Episode]:
    """The episodes with new rewards, the batched ones included."""
    made = [rescored(episode, rubric) for episode in episodes]
    whole = (one for one in made if one.steps and not one.error)
    rubric.finish(
        [replace(one, task=replace(one.task, extra=_NotSaved())) for one in whole]
    )  # steps are shared
    return made


def rescored(episode: Episode, rubric: Rubric) -> Episode:
    """An episode with new rewards. Each sees what it would have in play: the steps so far, and no metrics."""
    if episode.error:
        return episode
    so_far = replace(episode, task=replace(episode.task, extra=_NotSaved()), steps=[], stop=None, metrics={})
    scores: dict[str, float] = {}
    for step in episode.steps:
        so_far.steps.append(replace(step, rewards={}))
        # Only the policy knows that it is out of tokens, and says so after its last step.
        if step is episode.steps[-1] and episode.stop not in (Stop.TOKEN_BUDGET, Stop.REJECTED):
            so_far.stop = episode.stop
        earlier, scores = scores, rubric.scores(so_far)
        so_far.steps[-1].rewards = rubric.change(earlier, scores)
    return replace(episode, steps=so_far.steps)
