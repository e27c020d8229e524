"""Keeping episodes as they end, so that a resumed run plays none of them twice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from reflectgym.episode import Task
from reflectgym.evaluation.episodes import episode_from_row, episode_row
from reflectgym.inference.tokens import Segment
from reflectgym.io.files import append_json_lines, recover_json_lines
from reflectgym.policies.rollout import Rollout, RolloutStore


class SavedRollouts(RolloutStore):
    """A rollout store that is backed by a file. A failed episode is not kept, so it is tried again."""

    def __init__(self, path: Path | None, tasks: Sequence[Task], advance: Callable[[int], object]) -> None:
        super().__init__()
        self._path, self._advance = path, advance
        for row in recover_json_lines(path) if path else ():
            episode = replace(episode_from_row(row), task=tasks[row["index"]])
            self.done[row["index"]] = Rollout(episode, [Segment([], cut=True)] * row["cut_actions"])
        advance(len(self.done))

    def add(self, index: int, rollout: Rollout) -> None:
        """Keep a rollout, and count it in the progress bar."""
        super().add(index, rollout)
        if rollout.episode.error:
            return
        if self._path:
            cut = sum(segment.cut for segment in rollout.segments)
            append_json_lines(
                self._path, [{"index": index, "cut_actions": cut, **episode_row(rollout.episode)}]
            )
        self._advance(1)
