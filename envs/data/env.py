"""Environments whose tasks come from files: finding the data, and keeping its splits apart."""

import heapq
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from reflectgym.envs.data.splits import FolderLayout
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import Task
from reflectgym.errors import InputError, did_you_mean
from reflectgym.io.cache import stable_number
from reflectgym.io.copies import refuse_copies
from reflectgym.io.files import RECORD_SUFFIXES, each_record
from reflectgym.io.hub import Unreachable, pins_of
from reflectgym.progress import note
from reflectgym.questions import plain_question

T = TypeVar("T")

WHOLE_FILE = "file"
BARE_QUESTION = "bare_question"  # in `task.extra`, where choices or a context were added to the question
VALIDATION_SHARE = 0.1
MAX_VALIDATION_TASKS = 500


@dataclass
class DataSettings(EnvSettings):
    """The settings of an environment whose tasks come from files."""

    data: str | None = None
    """A file or a folder. By default it is `$REFLECTGYM_DATA/<name>`, or else the public source."""
    hold_out: bool = False
    """Whether a single file is training data to carve validation from, rather than the split to play."""


class DataEnv(ToolEnv):
    """An environment whose tasks come from files. A subclass gives `read` and `download`.

    If the data has no validation split, one is carved from the train split.
    """

    Settings = DataSettings
    settings: DataSettings
    splits: dict[str, list[Task]]

    def read(self, path: Path) -> dict[str, list[Task]]:
        """The tasks of a file or a folder, by split. A file with no splits of its own is `WHOLE_FILE`."""
        raise NotImplementedError

    def download(self) -> Path:
        """Fetch the public source, with the functions of `reflectgym.io.hub`."""
        raise InputError(f"{self.name} has no public source. Set env.data= to your file or folder.")

    def carve_key(self, task: Task) -> str:
        """The key that splits are carved by. Tasks with the same key land in the same split."""
        # This key keeps the carved splits the same from release to release, so that their scores compare.
        return format_1_key(task)

    def without_repeats(self, split: str, tasks: list[Task]) -> list[Task]:
        """A held-out split as it is scored. A benchmark's stays whole, as it was published."""
        if repeats := len(tasks) - len(set(map(question_key, tasks))):
            note(f"The {split} split is scored as published, with {repeats} repeated questions.")
        return tasks

    def prepare(self) -> None:
        self.data_path = self._locate()
        self.splits = self.read(self.data_path)
        for split, tasks in self.splits.items():
            if len({task.id for task in tasks}) < len(tasks):
                ids = sorted(task.id for task in tasks)
                twice = next(first for first, second in pairwise(ids) if first == second)
                raise InputError(f"The id {twice} stands twice in the {split} split of {self.data_path}.")
        if self.settings.hold_out and WHOLE_FILE in self.splits:
            self.splits = {"train": self.splits[WHOLE_FILE]}
        if "train" in self.splits:
            self._separate_train()
        for split in [split for split in self.splits if split != "train"]:
            self.splits[split] = self.without_repeats(split, self.splits[split])
        if self.report_split not in self.splits and "validation" in self.splits:
            self.report_split = "validation"

    def load_tasks(self, split: str) -> Sequence[Task]:
        if WHOLE_FILE in self.splits:
            return self.splits[WHOLE_FILE]
        if split not in self.splits:
            known = ", ".join(self.splits)
            raise InputError(
                f"{self.data_path} has no {split} split, only: {known}.{did_you_mean(split, self.splits)}"
            )
        return self.splits[split]

    def protocol(self, tasks: Sequence[Task]) -> dict[str, Any]:
        protocol = {**super().protocol(tasks), "data": str(self.data_path)}
        protocol |= {"downloaded": pins} if (pins := pins_of(self.data_path)) else {}
        return {**protocol, "split": WHOLE_FILE} if WHOLE_FILE in self.splits else protocol

    def _locate(self) -> Path:
        if self.settings.data is not None:
            path = Path(self.settings.data).expanduser()
            if not path.exists():
                raise InputError(
                    f"env.data={path} does not exist. Give a file or a folder of {self.name} data."
                )
            return path.resolve()
        root = os.environ.get("REFLECTGYM_DATA")
        if root and (path := Path(root, self.name).expanduser()).exists():
            return path.resolve()
        try:
            return self.download()
        except Unreachable as error:
            raise InputError(
                f"{error} Then set env.data= to that folder, or name it {self.name} and set "
                "REFLECTGYM_DATA to the folder above it."
            ) from error

    def _separate_train(self) -> None:
        held_out = {
            question_key(t) for split, tasks in self.splits.items() if split != "train" for t in tasks
        }
        train = [task for task in self.splits["train"] if question_key(task) not in held_out]
        if dropped := len(self.splits["train"]) - len(train):
            note(f"{dropped} train tasks also stand in a held-out split, and are left out of training.")
        if "validation" not in self.splits:
            keyed = [(self.carve_key(task), task) for task in train]
            if len({key for key, _ in keyed}) == 1:  # such as one stem over many sets of choices
                keyed = [(question_key(task), task) for task in train]
            keys = {key for key, _ in keyed}
            count = min(MAX_VALIDATION_TASKS, max(1, round(VALIDATION_SHARE * len(keys))), len(keys) - 1)
            carved = set(heapq.nsmallest(count, keys, key=lambda key: stable_number("carve", key)))
            # A question takes its other spellings with it.
            questions = {question_key(task) for key, task in keyed if key in carved}
            self.splits["validation"] = [task for task in train if question_key(task) in questions]
            train = [task for task in train if question_key(task) not in questions]
        self.splits["train"] = train


def question_key(task: Task) -> str:
    """A key for the question that ignores the id, so that a copy of a trained task is recognised."""
    # An identity is set where the text alone doesn't tell tasks apart.
    return _text_key(task.extra.get("identity", task.question))


def format_1_key(task: Task) -> str:
    """The key that run folders of format 1 hold. It forgives only case and spacing."""
    text = task.extra.get(BARE_QUESTION) or task.extra.get("identity", task.question)
    return f"{stable_number(' '.join(text.lower().split())):016x}"


def text_key(question: str) -> str:
    """A key for a question that is known only by its text, such as one in a chat."""
    return f"text:{_text_key(question)}"


def is_among(task: Task, keys: Collection[str]) -> bool:
    """Whether any of these keys, of whatever kind, recognises the task."""
    texts = (task.question, task.extra.get(BARE_QUESTION) or task.question)
    return bool(keys) and any(
        key in keys for key in (question_key(task), format_1_key(task), *map(text_key, texts))
    )


@lru_cache(maxsize=1 << 18)
def _text_key(text: str) -> str:
    return f"{stable_number(plain_question(text)):016x}"


def files_by_split(
    path: Path,
    split_of_word: Mapping[str, str],
    suffixes: Sequence[str] = RECORD_SUFFIXES,
    task_fields: Collection[str] = ("answer", "answers"),
    in_use: Callable[[Path], bool] = lambda _: False,
) -> dict[str, list[Path]]:
    """Sort a folder's data files into splits by the words in their names.

    A file that is left over is refused if it has one of `task_fields`, and is named unless it is `in_use`.
    """
    if path.is_file():
        return {WHOLE_FILE: [path]}
    return FolderLayout(split_of_word, suffixes, task_fields).sort(path, in_use)


def read_rows(files: Iterable[Path], read_row: Callable[[dict[str, Any]], T], layout: str) -> list[T]:
    """Apply `read_row` to every row. A row that it can't read is reported with the expected layout."""
    items: list[T] = []
    questions: dict[Path, list[str]] = {}
    for file in files:
        asked, number = questions.setdefault(file, []), 0
        for number, row in enumerate(each_record(file), 1):
            if isinstance(question := row.get("question"), str):
                asked.append(question)
            try:
                items.append(read_row(row))
            except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
                cause = f"has no {error}" if isinstance(error, KeyError) else f"can't be read ({error})"
                raise InputError(f"Row {number} of {file} {cause}. Expected {layout}.") from error
        if not number:
            raise InputError(f"{file} has no rows.")
    refuse_copies({file: map(_text_key, asked) for file, asked in questions.items()})
    return items


def text_field(row: Mapping[str, Any], name: str) -> str:
    """A row's field as text. A ValueError says that it is blank or of another type."""
    value = row[name]
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{name} is {value!r:.40}, not text")
    return str(value).strip()


ALL = "all"
TEST_ONE_IN = 5


class UnsplitEnv(DataEnv):
    """An environment whose data has no splits. A task's own key decides whether it is a test task."""

    def read_tasks(self, path: Path) -> list[Task]:
        """All the tasks of a file or a folder."""
        raise NotImplementedError

    def read(self, path: Path) -> dict[str, list[Task]]:
        self.all_tasks = self.read_tasks(path)
        return {WHOLE_FILE: self.all_tasks} if path.is_file() else self.split_by_key(self.all_tasks)

    def split_by_key(self, tasks: Iterable[Task]) -> dict[str, list[Task]]:
        """The train and test splits."""
        splits: dict[str, list[Task]] = {"train": [], "test": []}
        for task in tasks:
            splits["train" if stable_number("test", self.carve_key(task)) % TEST_ONE_IN else "test"].append(
                task
            )
        return splits

    def load_tasks(self, split: str) -> Sequence[Task]:
        return self.all_tasks if split == ALL else super().load_tasks(split)
