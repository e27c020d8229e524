"""The user's own questions, tools and passages, with no code beyond the tools."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from reflectgym.actions import Call
from reflectgym.envs.custom.corpus import read_passages
from reflectgym.envs.custom.rows import SUFFIXES
from reflectgym.envs.custom.tasks import ANSWER_COLUMNS, QUESTION_COLUMNS, read_tasks, user_columns, with_tags
from reflectgym.envs.data.env import WHOLE_FILE, DataEnv, DataSettings, files_by_split, question_key
from reflectgym.envs.loop.family import takes_any_answer
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.envs.loop.turns import check_follow_ups
from reflectgym.episode import Need, Task, ToolSpec
from reflectgym.errors import InputError, check_choice, check_range
from reflectgym.io.cache import fingerprint
from reflectgym.io.copies import refuse_copies
from reflectgym.progress import note, warn
from reflectgym.rewards.grading.numbers import same_number, stated_number
from reflectgym.rewards.grading.text import GRADER_VERSION, LETTERS, chosen_letter, loose, same_text, typed
from reflectgym.tools.calls import argument_problem, unknown_tool_message
from reflectgym.tools.corpus.reader import Corpus, Reader, other_way_to_page
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool, ToolResult

MOST_NAMED = 10  # tasks in one message
_NEVER_TOOLS = (type(None), bool, int, float, bytes, dict, list, tuple, set)
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "dev": "dev",
}


@dataclass
class CustomSettings(DataSettings):
    """The settings of an environment made from your own files."""

    tools: Any = None
    """A source of tools, or a list of them: a Python file or module, `mcp:...`, or a library tool's name.
    From Python, a source may also be a function, a class, an instance or a `Tool`."""
    corpus: str | None = None
    """A file or a folder of passages, for the tools `search`, `retrieve` and `lookup`."""
    hits: int = 2
    """The number of passages that a search shows."""
    match: Literal["text", "number"] = "text"
    """How answers are compared. As numbers, 1.10 equals 1.1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("env.hits", self.hits, 1, self.result_chars // 50)
        several = isinstance(self.tools, Sequence) and not isinstance(self.tools, str)
        sources = list(self.tools) if several else [] if self.tools is None else [self.tools]
        if any(type(source) in _NEVER_TOOLS for source in sources):
            raise InputError(
                f"env.tools={self.tools!r} must name a source of tools, or be a list of names. "
                "From Python it also takes functions, classes and instances."
            )
        self.tools = [os.fspath(source) if isinstance(source, os.PathLike) else source for source in sources]

    def for_protocol(self) -> dict[str, Any]:
        """A Python object among the tools is recorded by its name."""
        return EnvSettings.for_protocol(replace(self, tools=list(map(_source_name, self.tools))))


def _source_name(source: object) -> str:
    if isinstance(source, str):
        return source
    if isinstance(source, Tool):
        return source.spec.name
    named: Any = source if hasattr(source, "__qualname__") else type(source)
    return f"{named.__module__}:{named.__qualname__}"


class Custom(DataEnv):
    """An environment made from a file of questions and answers, with your own tools or passages."""

    Settings = CustomSettings
    settings: CustomSettings
    answer_form = "Give the answer alone."

    def read(self, path: Path) -> dict[str, list[Task]]:
        splits: dict[str, list[Task]] = {}
        fields = (*QUESTION_COLUMNS, *ANSWER_COLUMNS)
        for named, files in files_by_split(path, SPLIT_OF_WORD, SUFFIXES, fields, self._names).items():
            tasks = {file: read_tasks(file, self.settings.match == "number") for file in files}
            refuse_copies({file: map(question_key, found) for file, found in tasks.items()})
            for task in (task for found in tasks.values() for task in found):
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
        return with_tags(splits)

    def without_repeats(self, split: str, tasks: list[Task]) -> list[Task]:
        """A question counts once, unless its copies differ in what is right."""
        kept: dict[tuple[str, str], Task] = {}
        repeats = []
        for task in tasks:
            golds = (self.answer_words(task), *task.answers[1:]) if task.answers else ()
            right = sorted(loose(typed(answer)) for answer in golds)
            # A copy may list the same choices in another order on purpose, and then it has another letter.
            letter = task.answers[0] if "choices" in task.extra else None
            labels = fingerprint([right, letter, task.needs, *_later_labels(task)])
            if (first := kept.setdefault((question_key(task), labels), task)) is not task:
                repeats.append(f"{task.id} repeats {first.id}")
        if repeats:
            note(
                f"{len(repeats)} tasks of the {split} split are repeats, and are left out: {_some(repeats)}."
            )
        asked: dict[str, Task] = {}
        others = [
            f"{task.id} and {first.id}"
            for (key, _), task in kept.items()
            if (first := asked.setdefault(key, task)) is not task
        ]
        if others:
            warn(
                f"These tasks share a question but not its answer or calls, so each counts: {_some(others)}."
            )
        return list(kept.values())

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

    def answer_words(self, task: Task) -> str:
        choices = task.extra.get("choices")
        return choices[LETTERS.index(task.answers[0])] if choices else task.answers[0]

    def describe_data(self) -> dict[str, Any]:
        # Rewards read the gold calls, and may read any other column.
        labels = ((task.needs, user_columns(task), *_later_labels(task)) for task in self.tasks)
        return {
            "grader": GRADER_VERSION,
            "labels_fingerprint": fingerprint(labels),
            "corpus_fingerprint": self.corpus and self.corpus.fingerprint,
            "corpus_retriever": self.corpus and self.corpus.retriever.describe(),
        }

    def shared_tools(self) -> Iterable[Tool]:
        return self.tools

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        return self._corpus_tools(task.question)

    def grade(self, answer: str) -> dict[str, float]:
        task = self.episode.asked
        golds = task.answers
        if takes_any_answer(task):
            return {"success": True}
        if choices := task.extra.get("choices"):
            if letter := chosen_letter(answer, choices):
                return {"success": letter == golds[0]}
            golds = (self.answer_words(task), *golds[1:]) if self.settings.match == "number" else golds[1:]
        if self.settings.match == "number":
            return {"success": any(same_number(answer, gold, task.question) for gold in golds)}
        return {"success": any(same_text(answer, gold) for gold in golds)}

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Reading on in a needed passage; or a needed tool with other arguments, which may be as good."""
        needs, met = self.episode.task.needs or (), {i for done in self.toolbox.results for i in done.met}
        if call.name == "lookup" and any(need.evidence in result.evidence for need in needs):
            return True
        still_open = (n for i, n in enumerate(needs) if i not in met and n.turn == self.episode.turn)
        return any(need.evidence is None and need.allows(call.name) for need in still_open)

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

    def _names(self, path: Path) -> bool:
        """Whether a setting gives this file or folder another job, as `env.tools=table:stock.csv` does."""
        sources = [self.settings.corpus or "", *(one for one in self.settings.tools if isinstance(one, str))]
        names = (name for source in sources for name in (source, source.partition(":")[2]))
        return any(
            name and os.path.realpath(os.path.expanduser(name)) == str(path.resolve()) for name in names
        )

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
        golds = [*task.answers, *(answer for later in task.follow_ups for answer in later.answers)]
        numbers = golds if self.settings.match == "number" and "choices" not in task.extra else ()
        if others := [answer for answer in numbers if stated_number(answer) is None]:
            raise InputError(f"{where} has the answer {others[0]!r}, not one number. Set env.match=text.")
        check_follow_ups(task, self.single_turn, specs)
        if task.needs is None:
            return task
        for turn, later in enumerate(task.follow_ups, 1):
            if early := [n.call.name for n in task.needs if n.turn < turn and n.call.name in later.tools]:
                raise InputError(f"{where} has a gold call to {early[0]} while that tool is held back.")
        needs = [replace(self._need(need.call, specs, where), turn=need.turn) for need in task.needs]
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


def _later_labels(task: Task) -> list[Any]:
    return [task.follow_ups, [need.turn for need in task.needs or ()]] if task.follow_ups else []


def _some(items: list[str]) -> str:
    more = f", and {len(items) - MOST_NAMED} more" if len(items) > MOST_NAMED else ""
    return ", ".join(items[:MOST_NAMED]) + more
