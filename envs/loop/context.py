"""What the policy reads. Nothing here is given a task's answers or needs."""

import json
import re
from collections.abc import Sequence
from typing import Any

from reflectgym.actions import CALL_FORM, NEXT_MOVES, VERDICTS, Action
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import CallResult, Status, ToolSpec
from reflectgym.tools.summary import summarise_text

FIELDS = ("goal", "objects", "constraints", "output", "subtasks")
PLAN_FORM = "<plan>goal: … | objects: … | constraints: … | output: … | subtasks: first; second</plan>"
MAX_FIELD_CHARS = 500

_LABEL = re.compile(rf"\b({'|'.join(FIELDS)})(?: form)?:", re.IGNORECASE)


def write_plan(goal: str, objects: Sequence[str], output: str, subtasks: Sequence[str]) -> str:
    """The text of a plan, in the form that `read_plan` reads."""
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
    """What the policy's plan says, and which of its subgoals are done."""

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


REFLECTION_FORM = f'<reflect verdict="{"|".join(VERDICTS)}" next="{"|".join(NEXT_MOVES)}">why</reflect>'
REVIEW_FORM = '<reflect verdict="right|wrong">why</reflect>'
MOVE_FORM = f"{CALL_FORM} or <answer>ANSWER</answer>"
_PLAIN_KEYWORDS = {"type", "description", "title", "default", "enum"}


def variable_name(call_number: int) -> str:
    """The name by which a later call can use a call's whole result."""
    return f"$result{call_number}"


def describe_tool(spec: ToolSpec, context: str) -> str:
    """A tool's entry in a prompt, in the `compact` or the `full` form."""
    description = " ".join(spec.description.split())
    limit = "" if spec.call_limit is None else f" At most {spec.call_limit} calls."
    if context == "full":
        lines = [f"- {spec.name}: {description}{limit}", f"  Parameters: {_json(spec.parameters)}"]
        lines += [f"  Returns: {spec.returns}"] if spec.returns else []
        return "\n".join(lines + [f"  Example: {_json(example)}" for example in spec.examples])
    names, notes = [], []
    for name, schema in spec.parameters.get("properties", {}).items():
        schema = schema if isinstance(schema, dict) else {}
        optional = "" if name in spec.parameters.get("required", ()) else "?"
        kind = schema.get("type", "any")
        names.append(
            name
            + optional
            + ("" if kind == "string" else f": {kind if isinstance(kind, str) else '|'.join(kind)}")
        )
        detail = {key: value for key, value in schema.items() if key == "enum" or key not in _PLAIN_KEYWORDS}
        if note := " ".join(
            [*str(schema.get("description", "")).split(), *([_json(detail)] if detail else [])]
        ):
            notes.append(f"    {name}: {note}")
    if rest := {
        key: spec.parameters[key] for key in ("$defs", "anyOf", "oneOf", "allOf") if key in spec.parameters
    }:
        notes.append(f"    {_json(rest)}")
    return "\n".join([f"- {spec.name}({', '.join(names)}): {description}{limit}", *notes])


def built_in_instructions(
    settings: EnvSettings, answer_form: str, single_turn: bool, follow_ups: bool = False
) -> str:
    """The output format, how to plan and reflect, and when the episode stops."""
    lines = [f"Output format: in each step write a short thought, then {MOVE_FORM}. {answer_form}".rstrip()]
    if settings.context == "full":
        lines.append(f"Start your first step with {PLAN_FORM}. You may revise it later.")
    if settings.reflection in ("step", "both"):
        lines.append(f"After a result, start with {REFLECTION_FORM}.")
    if single_turn:
        stop = "you have one step and get no results, so make all your calls in it"
    else:
        review = ", and reviewed it" if settings.reflection in ("final", "both") else ""
        stop = f"you have given the answer{review}, or used {settings.max_steps} steps"
        if follow_ups:
            lines.append("Give an answer to each message of the user, who may then write again.")
            stop = (
                f"you have given the last answer{review}, or used {settings.max_steps} steps on one message"
            )
    return "\n".join([*lines, f"Stop condition: {stop}."])


class Context:
    """Writes one episode's observations. The transcript only grows, so each says only what changed."""

    def __init__(self, settings: EnvSettings, question: str) -> None:
        self.settings, self.question = settings, question
        self._plan = PlanState()
        self._state = self._fields()
        self._calls = 0

    def opening(self, instructions: str, tools: Sequence[ToolSpec]) -> str:
        """The prompt. What all tasks share comes first, so that a model reads it once for a whole batch."""
        settings, full = self.settings, self.settings.context == "full"
        lines = [
            instructions,
            "Candidate tools:" if full else "Tools:",
            *(describe_tool(t, settings.context) for t in tools),
        ]
        if full:
            lines += ["Calls so far: none", "Result summaries: none"]
            lines.append(f"Variables: none. Pass {variable_name(1)} as an argument to use all of result 1.")
            lines += [f"{name}: {value}" for name, value in self._state.items()]
        return "\n".join([*lines, f"Task: {self.question}"])

    def after(
        self, action: Action, results: Sequence[CallResult], steps_left: int, whole: bool = False
    ) -> str:
        """The observation after a step that didn't answer. `whole` turns summaries off."""
        lines = [line for result in results for line in self._result(result, whole)]
        lines += [f"Format: {problem}" for problem in action.problems]
        if self.settings.context == "full":
            self._plan.update(action, results, reflects=self.settings.reflection in ("step", "both"))
            state = self._fields()
            lines += [f"{name}: {value}" for name, value in state.items() if value != self._state[name]]
            self._state = state
        return "\n".join([*lines, f"Steps left: {steps_left}"])

    def follow_up(self, action: Action, question: str, tools: Sequence[ToolSpec], steps_left: int) -> str:
        """The observation after an answer to which the user replies. `tools` are those that are new."""
        *changes, steps = self.after(action, (), steps_left).split("\n")
        self.question = question
        listing = ["New tools:", *(describe_tool(t, self.settings.context) for t in tools)] if tools else []
        return "\n".join([*changes, *listing, f"User: {question}", steps])

    def _result(self, result: CallResult, whole: bool) -> list[str]:
        self._calls += 1
        query = f"{self.question} {_json(result.call.arguments)}"
        text = result.text if whole else summarise_text(result.text, query, self.settings.result_chars)
        lines = [f"{'Result' if result.status == Status.OK else 'Error'}: {text}"]
        full = self.settings.context == "full"
        if full:
            lines.insert(0, f"Call {self._calls}: {result.call.name or 'unreadable'}")
        if result.status == Status.OK and (full or text != result.text):
            summarised = "" if text == result.text else f" (all {len(result.text)} characters)"
            lines.append(f"Variables: + {variable_name(self._calls)}{summarised}")
        return lines

    def _fields(self) -> dict[str, str]:
        plan = self._plan
        return {
            "Current goal": plan.parse.get("goal") or "set by your plan",
            "Objects": plan.parse.get("objects") or "none",
            "Constraints": plan.parse.get("constraints") or "none",
            "Output form": plan.parse.get("output") or "none",
            "Known": "; ".join(plan.done) or "nothing",
            "Missing": "; ".join(plan.open) or "nothing",
            "Open subgoal": plan.open[0] if plan.open else "none",
            "Last error": plan.last_error or "none",
        }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
