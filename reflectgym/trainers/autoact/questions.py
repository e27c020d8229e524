"""Self-made questions, and the tasks that they become."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs import ToolEnv
from reflectgym.episode import Need, Task
from reflectgym.io.files import read_json_values

SINGLE = "single"  # the kind that the meta-agent writes whole, from one result or from none
KIND = "self_made_kind"  # the tag of a task that needs two pages
FILE = "questions.jsonl"


@dataclass(frozen=True)
class Pair:
    """A question and its answer, as the meta-agent wrote them."""

    question: str
    answer: str
    passage: str | None = None  # that it was written from
    kind: str = SINGLE
    pages: tuple[str, ...] = ()  # the titles of those that it needs, in the order of reading

    @property
    def text(self) -> str:
        """The pair in the form that the meta-agent is asked for."""
        return f"Question: {self.question}\nAnswer: {self.answer}"

    def task(self, env: ToolEnv, task_id: str, search: Call | None) -> Task:
        """The pair as a task. Each of its pages is a need, with a call like `search` that finds it."""
        task = env.pose(task_id, self.question, self.answer)
        if not (search and self.pages):
            return task
        needs = tuple(
            Need(Call(search.name, dict.fromkeys(search.arguments, title)), ("retrieve",), title)
            for title in self.pages
        )
        return replace(task, needs=needs, tags={**task.tags, KIND: self.kind})


class Dropped(Exception):
    """A draft that can't become a question. Its arguments are the reason, and the text that shows it."""


def read_pair(row: Mapping[str, Any]) -> Pair:
    """A pair from its stored form."""
    return Pair(**{**row, "pages": tuple(row.get("pages", ()))})


def read_pairs(folder: Path) -> list[Pair]:
    """The pairs that a finished stage kept."""
    return list(map(read_pair, read_json_values(folder / FILE)))
