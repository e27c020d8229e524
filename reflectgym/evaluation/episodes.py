"""Episodes as rows of `episodes.jsonl`, and back."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from reflectgym.episode import Episode
from reflectgym.io.files import read_json_values

_EPISODE = TypeAdapter(Episode)


def episode_row(episode: Episode) -> dict[str, Any]:
    """An episode as a row of `episodes.jsonl`. The task's `extra` is not saved."""
    row = asdict(replace(episode, task=replace(episode.task, extra={})))
    del row["task"]["extra"]
    return {"task_id": episode.task.id, "answer": episode.answer, "return": episode.total_reward, **row}


def episode_from_row(row: dict[str, Any]) -> Episode:
    """The episode that a row holds."""
    return _EPISODE.validate_python(row)


def read_episodes(path: Path) -> list[Episode]:
    """Read the episodes that a run saved.

    Args:
        path: A run's `episodes.jsonl`, or that of an earlier stage or a later attempt.

    Returns:
        The episodes, in the order of their tasks. Each task's `extra` is empty.
    """
    return list(map(episode_from_row, read_json_values(path)))
