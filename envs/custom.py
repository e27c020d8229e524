"""The user's own questions, tools and passages, with no code beyond the tools."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.custom_data import SUFFIXES, read_passages, read_tasks
from reflectgym.envs.data import WHOLE_FILE, DataEnv, DataSettings, files_by_split
from reflectgym.episode import Need, Task, ToolSpec
from reflectgym.errors import InputError, check_choice, check_range
from reflectgym.rewards.numbers import same_number, stated_number
from reflectgym.tools.calls import argument_problem, unknown_tool_message
from reflectgym.tools.corpus import Corpus, Reader, other_way_to_page
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool, ToolResult

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "dev": "dev",
}


@dataclass
class CustomSettings(DataSettings):
    tools: Any = None  # a source or a list of them: a Python file or module, mcp:..., or a library tool
    corpus: str | None = None  # passages, for search, retrieve and lookup
    hits: int = 2  # passages that a search shows
    match: str = "text"  # or number: 1.10 equals 1.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("env.match", self.match, ("text", "number"))
        check_range("env.hits", self.hits, 1, self.result_chars // 50)
        several = isinstance(self.tools, Sequence) and not isinstance(self.tools, str)
        sources = list(self.tools) if several else [] if self.tools is None else [self.tools]
        if not all(isinstance(source, str | os.PathLike) for source in sources):
            raise InputError(f"env.tools={self.tools!r} must name a source of tools, or be a list of names.")
        self.tools = [os.fspath(source) for source in sources]


class Custom(DataEnv):
    Settings = CustomSettings
    answer_form = "Give the answer alone."

    def read(self, path: Path) -> dict[str, list[Task]]:
        splits: dict[str, list[Task]] = {}
        for named, files in files_by_split(path, SPLIT_OF_WORD, SUFFIXES).items():
            for task in (
                task for file in files for task in read_tasks(file, self.settings.match == "number")
            ):
                split = task.extra.get("split", named)
                if "split" in task.extra:
                    check_choice(f"Task {task.id} of {path}: split", split, SPLIT_OF_WORD)
                splits.setdefault(SPLIT_OF_WORD.get(split, split), []).append(task)
        if WHOLE_FILE in splits and len(splits) > 1:
            raise InputError(
                f"Task {splits[WHOLE_FILE][0].id} of {path} has no split. Give every row one, or none."
            )
        if "dev" in splits and "test" not in splits:
            self.report_split = "dev"
        return splits

    def prepare(self) -> None:
        super().prepare()
        settings = self.settings
        if not settings.tools and settings.corpus is None:
            raise InputError(
                "env=custom has no tools. Set env.tools=my_tools.py, or env.corpus=passages.csv."
            )
        self.tools = [
            t for source in settings.tools for t in load_tools(source, mcp_seconds=settings.tool_timeout)
        ]
        self.corpus = None
        if settings.corpus is not None:
            self.corpus = Corpus(read_passages(Path(settings.corpus).expanduser()), self.retriever)
        specs = {tool.spec.name: tool.spec for tool in [*self.tools, *self._corpus_tools("")]}
        self.splits = {
            split: [self._checked(t, specs) for t in tasks] for split, tasks in self.splits.items()
        }

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        if self.settings.match == "number" and stated_number(answer) is None:
            raise ValueError("its answer is not one number")
        return super().pose(task_id, question, answer)

    def describe_data(self) -> dict[str, Any]:
        return {
            "corpus_fingerprint": self.corpus and self.corpus.fingerprint,
            "corpus_retriever": self.corpus and self.corpus.retriever.describe(),
        }

    def shared_tools(self) -> Iterable[Tool]:
        return self.tools

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        return self._corpus_tools(task.question)

    def grade(self, answer: str) -> dict[str, float]:
        (gold,) = self.episode.task.answers
        if self.settings.match == "number":
            return {"success": same_number(answer, gold)}
        return {"success": _plain(answer) == _plain(gold)}

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Reading on in a needed passage; or a needed tool with other arguments, which may be as good."""
        needs, met = self.episode.task.needs or (), {i for done in self.toolbox.results for i in done.met}
        if call.name == "lookup" and any(need.evidence in result.evidence for need in needs):
            return True
        return any(n.evidence is None and n.allows(call.name) for i, n in enumerate(needs) if i not in met)

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        loose = {
            index: replace(need, call=self._loose(need.call))
            for index, need in open_needs.items()
            if need.allows(call.name)
        }
        return super().needs_met(loose, self._loose(call), result)

    def alternatives(self, call: Call) -> list[Call]:
        """Only a title that names one passage is as good as a search."""
        if self.corpus is None or call.name not in ("search", "retrieve"):
            return []
        (text,) = call.arguments.values()
        found = self.corpus.search(text, 1)
        if not found or len(self.corpus.titled(found[0].title)) > 1:
            return []
        return other_way_to_page(Call(call.name, dict.fromkeys(call.arguments, found[0].title)))

    def _loose(self, call: Call) -> Call:
        """With defaults filled in, and without the case and spacing of text."""
        schemas = (
            tool.spec.parameters.get("properties", {}) if (tool := self.toolbox.pool.get(call.name)) else {}
        )
        defaults = {
            name: s["default"] for name, s in schemas.items() if isinstance(s, dict) and "default" in s
        }
        arguments = (defaults | call.arguments).items()
        return Call(
            call.name, {k: "".join(v.casefold().split()) if isinstance(v, str) else v for k, v in arguments}
        )

    def _corpus_tools(self, question: str) -> list[Tool]:
        if self.corpus is None:
            return []
        return Reader(self.corpus, question, self.settings.hits, self.settings.result_chars).tools()

    def _checked(self, task: Task, specs: dict[str, ToolSpec]) -> Task:
        where = f"Task {task.id} of {self.data_path}"
        if self.settings.match == "number" and stated_number(task.answers[0]) is None:
            raise InputError(
                f"{where} has the answer {task.answers[0]!r}, not one number. Set env.match=text."
            )
        if task.needs is None:
            return task
        needs = [self._need(need.call, specs, where) for need in task.needs]
        return replace(task, needs=tuple(needs))

    def _need(self, call: Call, specs: dict[str, ToolSpec], where: str) -> Need:
        """A gold search stands for the passage that it finds, so that any query that finds it will do."""
        spec = specs.get(call.name)
        problem = (
            argument_problem(spec, call.arguments) if spec else unknown_tool_message(call.name, list(specs))
        )
        if problem:
            raise InputError(f"{where} has a gold call that can't be made. {problem}")
        if self.corpus is None or call.name not in ("search", "retrieve"):
            return Need(call)
        (text,) = call.arguments.values()
        if not (found := self.corpus.search(text, 1) if call.name == "search" else self.corpus.titled(text)):
            raise InputError(f"{where} has a gold {call.name} for {text!r} that finds nothing in env.corpus.")
        return Need(call, ("search", "retrieve"), found[0].key if call.name == "search" else found[0].title)


def _plain(text: str) -> str:
    """Signs, points and zeros all count. Only case, spacing and a closing full stop don't."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
