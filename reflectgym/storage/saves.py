"""What an unfinished run keeps so that it can go on. A run that finishes deletes it."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.episode import Task
from reflectgym.errors import InputError
from reflectgym.evaluation.episodes import episode_from_row, episode_row
from reflectgym.inference.tokens import Segment
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import append_json_lines, read_json_values, recover_json_lines, write_atomically
from reflectgym.policies.rollout import Rollout, RolloutStore


@dataclass(frozen=True)
class ResumeFolder:
    folder: Path

    def path(self, name: str) -> Path:
        self.folder.mkdir(exist_ok=True)
        return self.folder / name

    def once(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` returns, as JSON. A resumed run gets what it returned the first time."""
        path = self.path(f"{name}.json")
        if not path.exists():
            write_atomically(path, json.dumps(make()))
        return read_json_values(path)[0]

    def pin(self, name: str, inputs: Iterable[Any]) -> None:
        """Refuse to go on with work whose inputs are no longer the same."""
        key = fingerprint(inputs)
        if self.once(f"{name}.inputs", lambda: key) != key:
            raise InputError(
                f"The data or tools have changed since {self.folder.parent} was started. Choose another out=."
            )


class SavedRollouts(RolloutStore):
    """It writes each episode as it ends. One that failed is not kept, so a resumed run tries it again."""

    def __init__(self, path: Path | None, tasks: Sequence[Task], advance: Callable[[int], object]) -> None:
        super().__init__()
        self._path, self._advance = path, advance
        for row in recover_json_lines(path) if path else ():
            episode = replace(episode_from_row(row), task=tasks[row["index"]])
            self.done[row["index"]] = Rollout(episode, [Segment([], cut=True)] * row["cut_actions"])
        advance(len(self.done))

    def add(self, index: int, rollout: Rollout) -> None:
        super().add(index, rollout)
        if rollout.episode.error:
            return
        if self._path:
            cut = sum(segment.cut for segment in rollout.segments)
            append_json_lines(
                self._path, [{"index": index, "cut_actions": cut, **episode_row(rollout.episode)}]
            )
        self._advance(1)
