"""The policy's parse of its instruction, and how far through it the episode is. No gold label is read."""

import re
from collections.abc import Sequence

from reflectgym.actions import Action
from reflectgym.episode import CallResult, Status

FIELDS = ("goal", "objects", "constraints", "output", "subtasks")
PLAN_FORM = "<plan>goal: … | objects: … | constraints: … | output: … | subtasks: first; second</plan>"
MAX_FIELD_CHARS = 500

_LABEL = re.compile(rf"\b({'|'.join(FIELDS)})(?: form)?:", re.IGNORECASE)


def write_plan(goal: str, objects: Sequence[str], output: str, subtasks: Sequence[str]) -> str:
    values = (goal, ", ".join(objects) or "none", "none", output, "; ".join(subtasks))
    return " | ".join(f"{name}: {value}" for name, value in zip(FIELDS, values, strict=True))


def read_plan(text: str) -> dict[str, str]:
    """The labelled fields. Text before the first label is the goal."""
    unlabelled, *pieces = _LABEL.split(text)
    pairs = [("goal", unlabelled), *zip(pieces[::2], pieces[1::2], strict=True)]
    cleaned = ((label.lower(), value.strip(" |;\n")[:MAX_FIELD_CHARS]) for label, value in pairs)
    return {
        label: " ".join((value.replace("\n", "; ") if label == "subtasks" else value).split())
        for label, value in cleaned
        if value
    }


class PlanState:
    def __init__(self) -> None:
        self.parse: dict[str, str] = {}
        self.done: list[str] = []
        self.open: list[str] = []
        self.last_error = ""
        self._awaits_verdict = False

    def update(self, action: Action, results: Sequence[CallResult], reflects: bool) -> None:
        """A subgoal closes on a verdict of useful; with no reflections, when a call succeeds."""
        if reflects and self._awaits_verdict and action.reflection and action.reflection.verdict == "useful":
            self._close_subgoal()
        revised = read_plan(action.plan or "")
        self.parse.update(revised)
        if "subtasks" in revised:
            subtasks = (subtask.strip() for subtask in revised["subtasks"].split(";"))
            self.open = [subtask for subtask in subtasks if subtask and subtask not in self.done]
        self._awaits_verdict = any(result.status == Status.OK for result in results)
        if self._awaits_verdict and not reflects:
            self._close_subgoal()
        if results:
            failed = [result for result in results if result.status != Status.OK]
            self.last_error = f"{failed[-1].status} in {failed[-1].call.name or 'a call'}" if failed else ""

    def _close_subgoal(self) -> None:
        if self.open:
            self.done.append(self.open.pop(0))
