"""Benchmarks that were published as one evaluation set, with no splits."""

from collections.abc import Sequence
from pathlib import Path

from reflectgym.cache import stable_number
from reflectgym.envs.data import WHOLE_FILE, DataEnv
from reflectgym.episode import Task

ALL = "all"
TEST_ONE_IN = 5


class UnsplitEnv(DataEnv):
    """A task's own key decides whether it is for testing, whatever other files are there."""

    def read_tasks(self, path: Path) -> list[Task]:
        raise NotImplementedError

    def read(self, path: Path) -> dict[str, list[Task]]:
        self.all_tasks = self.read_tasks(path)
        if path.is_file():
            return {WHOLE_FILE: self.all_tasks}
        splits: dict[str, list[Task]] = {"train": [], "test": []}
        for task in self.all_tasks:
            splits["train" if stable_number("test", self.carve_key(task)) % TEST_ONE_IN else "test"].append(
                task
            )
        return splits

    def load_tasks(self, split: str) -> Sequence[Task]:
        return self.all_tasks if split == ALL else super().load_tasks(split)
