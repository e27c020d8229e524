"""The reward of `preset=search_r1`. Runs name it in their settings as `reflectgym.envs.qa:official_score`."""

from reflectgym.episode import Episode


def official_score(episode: Episode) -> float | None:
    """The last answer's official metric, whatever supports it. It is None with no gold answer."""
    if not episode.answered:
        return 0.0
    grade = episode.answered[-1].grade
    return grade[episode.metric] if grade else None
