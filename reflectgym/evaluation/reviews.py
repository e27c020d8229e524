"""What the review of a first answer does: the errors it catches, the answers it spoils, and its gain."""

from collections.abc import Sequence

import numpy as np

from reflectgym.episode import Due, Episode
from reflectgym.evaluation.statistics import change_interval
from reflectgym.storage.results import Review


def review_scores(episodes: Sequence[Episode]) -> Review | None:
    """The counts over the reviewed episodes, and the gain over all. With no graded review it is None."""
    reviewed = [(one, verdict) for one in episodes if (verdict := _verdict(one)) is not None]
    if not reviewed or len(metrics := {episode.metric for episode in episodes}) > 1:
        return None
    (metric,) = metrics
    was_right, objected, is_right = np.array(
        [
            (_first(one, "success") == 1, said == "wrong", one.metrics["success"] == 1)
            for one, said in reviewed
        ]
    ).T
    before = np.array([_first(episode, metric) for episode in episodes])
    after = np.array([episode.metrics[metric] for episode in episodes])
    interval = change_interval(before, after, [episode.task.cluster for episode in episodes])
    return {
        "wrong": int(sum(~was_right)),
        "caught": int(sum(~was_right & objected)),
        "mended": int(sum(~was_right & is_right)),
        "right": int(sum(was_right)),
        "doubted": int(sum(was_right & objected)),
        "spoiled": int(sum(was_right & ~is_right)),
        "gain": {"mean": float(np.mean(after - before)), "interval": list(interval)},
    }


def _verdict(episode: Episode) -> str | None:
    """What the review said, which is empty if it gave no verdict."""
    review = next((step for step in episode.steps if step.due == Due.REVIEW), None)
    if review is None or not episode.answered[0].grade:
        return None
    return (review.action.reflection.verdict or "") if review.action.reflection else ""


def _first(episode: Episode, metric: str) -> float:
    """The score that the episode would have had with no review."""
    grade = episode.answered[0].grade if episode.answered else None
    return {**episode.metrics, **(grade or {})}[metric]
