"""What a family of tasks tells the loop. Only `load_tasks` and some tools are required."""

import random
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from reflectgym.actions import Call
from reflectgym.envs.loop.context import write_plan
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import Episode, Need, Task, ToolSpec
from reflectgym.io.cache import stable_number
from reflectgym.rewards.grading.text import GRADER_VERSION, same_phrase
from reflectgym.rewards.metrics import same_value
from reflectgym.tools.calls import argument_problem
from reflectgym.tools.tool import Tool, ToolResult

_OFF_TOPIC = (
    "The ferry timetable changes on the first of the month.",
    "Store the paint in a cool, dry place.",
    "This page has been moved to the archive.",
)


class TaskFamily:
    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    metric: str = "success"  # the official metric, which the answer reward reads
    grade_names: tuple[str, ...] = ("success",)  # all are 0 for an episode with no answer
    report_split: str = "test"  # what a run is evaluated on
    answer_form: str = ""  # a sentence for the prompt
    single_turn: bool = False  # one action, whose calls get no feedback
    cannot_pose: str | None = None  # why a question and an answer don't make a task here

    episode: Episode

    # Tasks

    def load_tasks(self, split: str) -> Sequence[Task]:
        raise NotImplementedError

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        """A fixed sample. Files are often sorted by level or type, which would bias their first rows."""
        return sorted(tasks, key=lambda task: stable_number("subset", task.question))[:limit]

    def describe_data(self) -> dict[str, Any]:
        """What else a protocol must say for two scores to be comparable. Extend it with `super()`."""
        return {"grader": GRADER_VERSION}

    def pose(self, task_id: str, question: str, answer: str) -> Task:
        """A task from a question and an answer that a model wrote. A ValueError says why they make none."""
        return Task(task_id, question, (answer,))

    def answer_words(self, task: Task) -> str:
        """The answer as a passage would state it."""
        return task.answers[0]

    # Tools

    def shared_tools(self) -> Iterable[Tool]:
        """Tools with no state. Called once, however many episodes are played."""
        return ()

    def episode_tools(self, task: Task) -> Iterable[Tool]:
        """Tools whose state is private to an episode. Called at every reset: assign that state anew here."""
        return ()

    def withheld_tools(self, task: Task) -> Collection[str]:
        """Tools of a searched pool that the retriever never offers for this task."""
        return ()

    def argument_problem(self, spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
        return argument_problem(spec, arguments)

    def alternatives(self, call: Call) -> list[Call]:
        """Calls to other tools that do the same job. Only a tool that has one can go down."""
        return []

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        return generator.choice(_OFF_TOPIC)

    # Judging

    def grade(self, answer: str) -> dict[str, float]:
        """Whether the answer is one of the task's. Signs, points and zeros count."""
        return {"success": any(same_phrase(answer, gold) for gold in self.episode.task.answers)}

    def needs_met(self, open_needs: Mapping[int, Need], call: Call, result: ToolResult) -> tuple[int, ...]:
        """The open needs that a successful call meets: any evidence it brings, and one call to be made."""
        allowed = {index: need for index, need in open_needs.items() if need.allows(call.name)}
        found = [index for index, need in allowed.items() if need.evidence in result.evidence]
        made = [index for index, need in allowed.items() if need.evidence is None and _accepts(need, call)]
        return (*found, *made[:1])

    def is_neutral(self, call: Call, result: ToolResult) -> bool:
        """Whether the labels can't judge this successful call, which met no need."""
        return False

    # Scripted play

    def gold_answer(self, task: Task) -> str:
        return task.answers[0]

    def oracle_call(self, need: Need) -> Call:
        return need.call

    def can_be_met(self, need: Need) -> bool:
        return True

    def can_demonstrate(self, task: Task) -> bool:
        """With no labels for calls, a demonstration would teach answering without a tool."""
        return task.needs is not None

    def demonstration_call(self, open_needs: Sequence[Need], seen: str) -> Call | None:
        """The next call to imitate, made only from `seen`: the question and the results so far."""
        return next(
            (need.call for need in open_needs if _comes_from(need.call.arguments, seen.lower())), None
        )

    def thought(self, call: Call) -> str:
        return f"I will call {call.name}."

    def closing_thought(self, task: Task) -> str:
        return "I can answer."

    def plan(self, question: str) -> str:
        """A plan written from the question alone."""
        names = dict.fromkeys(re.findall(r"(?<= )[A-Z]\w+(?: [A-Z]\w+)*", question))
        return write_plan("do the task", list(names)[:4], "an answer", ["use the tools", "answer"])


def _accepts(need: Need, call: Call) -> bool:
    accepted = need.accepted or {name: [value] for name, value in need.call.arguments.items()}
    return call.arguments.keys() == accepted.keys() and all(
        any(same_value(call.arguments[name], value) for value in values) for name, values in accepted.items()
    )


def _comes_from(value: Any, seen: str) -> bool:
    if isinstance(value, dict | list):
        return all(_comes_from(item, seen) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool) or str(value).lower() in seen
