"""An episode as plain lines that say who wrote what, and replies in that form read back into actions."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Any

from reflectgym.actions import REVIEW_VERDICTS, Call, Reflection, parse_action, write_action
from reflectgym.envs.loop.context import describe_tool
from reflectgym.episode import Due, Episode, Status, Step, ToolSpec
from reflectgym.errors import InputError
from reflectgym.policies.dialogue import few_shot

PLAN, TOOL, REFLECT, WORLD = "plan", "tool", "reflect", "world"
ANSWER = "answer"  # the action that gives it
REVIEW_INSTRUCTION = (
    "You check the answer against the results. "
    "Write Review: and one sentence, then Verdict: and right or wrong."
)
_NOT_OF_THE_ANSWER = re.compile(r"(?im)^the answer is\b:?|\banswer\**:\**\Z")


@dataclass(frozen=True)
class Line:
    """A piece of an episode, and the role that wrote it."""

    speaker: str
    text: str
    action: str = ""  # a tool's name, or ANSWER
    sound: bool = True  # not a call that was refused, nor a false verdict


def lines_of(episode: Episode) -> list[Line]:
    """An episode as lines. They omit the steps left, so that they don't depend on the step limit."""
    lines = [Line(WORLD, f"Task: {episode.task.question}")]
    for index, step in enumerate(episode.steps):
        action, thought = step.action, step.action.thought
        if step.due == Due.REVIEW:
            if (review := action.reflection) and review.verdict in REVIEW_VERDICTS:
                grade = episode.steps[index - 1].grade
                true = not grade or bool(grade["success"]) == (review.verdict == "right")
                lines.append(Line(REFLECT, f"Review: {review.text}\nVerdict: {review.verdict}", sound=true))
        elif action.answer is not None:
            # A wrong answer that was later replaced is history, and nothing to imitate.
            stands = step.grade is None or step is episode.answered[-1] or bool(step.grade.get("success"))
            lines += [
                plan_line(thought, ANSWER, stands),
                Line(TOOL, f"Answer: {action.answer}", ANSWER, stands),
            ]
        for result in step.results:
            if not (call := result.call).problem:
                ran = result.status not in (Status.UNKNOWN_TOOL, Status.BAD_ARGUMENTS)
                arguments = f"Arguments: {json.dumps(call.arguments, ensure_ascii=False)}"
                lines += [plan_line(thought, call.name, ran), Line(TOOL, arguments, call.name, ran)]
                thought = ""
        if step.grade is None and step.due != Due.REVIEW and step.observation != "Done.":
            lines.append(Line(WORLD, _observed(step)))
    return lines


def plan_line(thought: str, action: str, sound: bool = True) -> Line:
    """The planner's line for a thought and the name of an action."""
    start = f"Thought: {' '.join(thought.split())}\n" if thought else ""
    return Line(PLAN, f"{start}Action: {action}", action, sound)


def as_text(lines: Iterable[Line]) -> str:
    """The lines as one text."""
    return "\n".join(line.text for line in lines)


def prompt(
    instruction: str, shown: Sequence[Sequence[Line]], lines: Sequence[Line], *speakers: str
) -> tuple[str, ...]:
    """Chat turns in which the speakers' lines are the assistant's, and all others the user's."""

    def turns(of: Sequence[Line]) -> list[str]:
        return [as_text(run) for _, run in groupby(of, lambda line: line.speaker in speakers)]

    # An example ends with the assistant's last turn.
    shots = [whole[: len(whole) // 2 * 2] for whole in map(turns, shown)]
    return few_shot(instruction, shots, turns(lines))


def list_actions(tools: Iterable[ToolSpec]) -> str:
    """The list of tools for a prompt, which ends with the action that answers."""
    tools = list(tools)
    if any(spec.name == ANSWER for spec in tools):
        raise InputError(f"This method gives its answer by an action named {ANSWER}. Rename your tool.")
    return "\n".join(
        ["Actions:", *(describe_tool(s, "compact") for s in tools), f"- {ANSWER}: Give the answer."]
    )


def named_actions(reply: str, names: Collection[str]) -> list[str]:
    """The names that a reply mentions, in order, whatever their case."""
    by_folded = {name.casefold(): name for name in names}
    words = re.findall(r"\w+(?:[.-]\w+)*", reply)
    return [
        word if word in names else by_folded[word.casefold()]
        for word in words
        if word.casefold() in by_folded
    ]


def read_plan(reply: str, names: Collection[str]) -> tuple[str, str, str]:
    """(thought, action, what follows). An unknown action is as it was written, and a missing one is empty."""
    match = re.search(r"(?i)\baction:\W*(\w+(?:[.-]\w+)*)", reply)
    thought = re.sub(r"(?i)^\s*thought:", "", reply[: match.start()] if match else reply)
    thought = parse_action(write_action(thought=thought)).thought
    if match is None:
        return thought, "", ""
    return thought, [*named_actions(match[1], names), match[1]][0], reply[match.end() :]


def chosen_actions(reply: str, names: Collection[str]) -> list[str]:
    """Like `named_actions`, but "answer" in prose before the first tool is only a word."""
    named = named_actions(reply, [*names, ANSWER])
    in_prose = not re.match(rf"(?i)\W*(action:\W*)?{ANSWER}\b", reply) and set(named) != {ANSWER}
    return list(dropwhile(lambda name: in_prose and name == ANSWER, named))


def marked_answer(reply: str) -> str | None:
    """The text in answer tags or after the last `Answer:`, if there is any."""
    return parse_action(reply).answer or [None, *re.findall(r"(?i)\banswer\**:[*\s]*([^*\s].*)", reply)][-1]


def read_answer(reply: str) -> str:
    """What is marked as the answer, or else the last line."""
    unmarked = _NOT_OF_THE_ANSWER.sub("", reply.strip()).strip("*\n ")
    return (marked_answer(reply) or (unmarked.splitlines() or [""])[-1]).strip()


def read_call(reply: str, spec: ToolSpec) -> Call:
    """Read a tool's arguments. Bare text is its one text argument, and the environment refuses the rest."""
    text = re.sub(r"(?i)^\s*arguments:", "", reply).strip()
    properties, required = spec.parameters.get("properties", {}), spec.parameters.get("required", [])
    arguments: Any = text if properties else {}
    if "{" in text and properties:
        try:
            arguments, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        except (ValueError, RecursionError):
            return Call(spec.name, arguments)
        if arguments.keys() == {"name", "arguments"} and arguments["name"] == spec.name:
            arguments = arguments["arguments"]  # the whole call, as tool-tuned models write it
    elif text and len(required) == 1 and _is_text(properties.get(required[0])):
        arguments = {required[0]: text.splitlines()[0]}
    return Call(spec.name, arguments)


def write_move(thought: str, spec: ToolSpec | None, reply: str) -> str:
    """The action for a reply that holds a tool's arguments or, with no tool, the answer."""
    if spec is None:
        return write_action(thought=thought, answer=read_answer(reply))
    return write_action(thought=thought, calls=[read_call(reply, spec)])


def write_review(reply: str) -> str:
    """The action for a reply that holds a review and its verdict."""
    match = re.search(r"(?i)\bverdict:\W*(right|wrong)\b", reply)
    if match is None:
        return write_action(thought=reply)
    why = re.sub(r"(?i)^\s*review:", "", reply[: match.start()]).strip()
    return write_action(reflection=Reflection(match[1].lower(), text=why))


def _observed(step: Step) -> str:
    """A step's observation. Errors of format are reworded, because these lines use no tags."""
    if not step.results and step.turn_grade is not None:
        return re.sub(r"\A(?:Format: .*\n)*|\nSteps left: \d+\Z", "", step.observation)
    if not step.results:
        return f"Error: Name one of the actions. An {ANSWER} can't be empty."
    if all(result.call.problem for result in step.results):
        return "Error: The arguments must be one JSON object."
    return re.sub(r"\nSteps left: \d+$", "", step.observation)


def _is_text(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"
