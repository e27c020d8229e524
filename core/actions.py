"""The action grammar: a plan, a reflection, a thought, and then calls or an answer."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

VERDICTS = ("useful", "useless", "error")
REVIEW_VERDICTS = ("right", "wrong")
NEXT_MOVES = ("continue", "retry", "fix_arguments", "switch_tool", "finish")
TAG_NAMES = ("plan", "reflect", "think", "tool_call", "answer")
CALL_FORM = '<tool_call>{"name": "TOOL", "arguments": {"KEY": "VALUE"}}</tool_call>'

MAX_ACTION_CHARS = 100_000
MAX_CALLS = 32
MAX_NESTING = 50

_TAG = re.compile(rf"<(/?)({'|'.join(TAG_NAMES)})(\s[^<>]{{0,200}})?>")
# Replacing a whole tag can complete one around it, as in "<plan a<answer>b>". Replacing every start can't.
_TAG_START = re.compile(rf"<(?=/?({'|'.join(TAG_NAMES)})[\s>])")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']?(\w+)""")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why the call could not be read


@dataclass(frozen=True)
class Reflection:
    verdict: str
    next: str | None = None  # a final review has none
    text: str = ""


@dataclass(frozen=True)
class Action:
    text: str
    plan: str | None = None
    reflection: Reflection | None = None
    thought: str = ""
    calls: tuple[Call, ...] = ()
    answer: str | None = None
    problems: tuple[str, ...] = ()  # each break of the grammar, worded as what to mend


def write_action(
    *,
    plan: str | None = None,
    reflection: Reflection | None = None,
    thought: str = "",
    calls: Sequence[Call] = (),
    answer: str | None = None,
) -> str:
    lines = [] if plan is None else [f"<plan>{_without_tags(plan)}</plan>"]
    if reflection:
        move = f' next="{reflection.next}"' if reflection.next else ""
        lines.append(
            f'<reflect verdict="{reflection.verdict}"{move}>{_without_tags(reflection.text)}</reflect>'
        )
    if thought:
        lines.append(_without_tags(thought))
    for call in calls:
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        body = _TAG_START.sub(r"\\u003c", body)
        lines.append(f"<tool_call>{body}</tool_call>")
    if answer is not None:
        lines.append(f"<answer>{_without_tags(answer)}</answer>")
    return "\n".join(lines)


def parse_action(text: str) -> Action:
    """Read any string, in linear time. What breaks the grammar goes into `problems`."""
    if len(text) > MAX_ACTION_CHARS:
        problem = f"The action is over {MAX_ACTION_CHARS:,} characters. Shorten it."
        return Action(text[:MAX_ACTION_CHARS], problems=(problem,))
    text = _encodable(text)
    problems: list[str] = []
    bodies: dict[str, list[str]] = {name: [] for name in TAG_NAMES}
    reflections = []
    for name, attributes, body in _blocks(text, problems):
        acted = bodies["tool_call"] or bodies["answer"]
        if acted and name not in ("tool_call", "answer"):
            problems.append("End the action with the call or the answer.")
        elif name == "reflect":
            reflections.append(_read_reflection(attributes, body, problems))
        else:
            bodies[name].append(body)

    calls, answers = bodies["tool_call"], bodies["answer"]
    if len(reflections) > 1 or len(bodies["plan"]) > 1:
        problems.append("Write at most one <reflect> and one <plan>.")
    if len(calls) > MAX_CALLS:
        problems.append(f"Make at most {MAX_CALLS} calls in one action.")
        calls = []
    if answers and (calls or len(answers) > 1 or not answers[0]):
        problems.append("Give one <answer> that is not empty, in an action with no call.")
        answers = []
    return Action(
        text=text,
        plan=bodies["plan"][0] if bodies["plan"] else None,
        reflection=reflections[0] if reflections else None,
        thought=" ".join(filter(None, bodies["think"])),
        calls=tuple(_read_call(body) for body in calls),
        answer=answers[0] if answers else None,
        problems=tuple(dict.fromkeys(problems)),
    )


def _blocks(text: str, problems: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yield (tag name, attributes, body). Text outside any tag is a thought."""
    opened: re.Match[str] | None = None
    position = 0
    for tag in _TAG.finditer(text):
        closing, name = tag[1], tag[2]
        if opened and closing and name == opened[2]:
            yield name, opened[3] or "", text[position : tag.start()].strip()
            opened = None
        elif opened and opened[2] in ("tool_call", "think"):
            continue  # an argument or a thought may quote a tag
        else:
            if opened:
                problems.append(f"Close <{opened[2]}> with </{opened[2]}>.")
            elif loose := text[position : tag.start()].strip():
                yield "think", "", loose
            # Some chat templates open <think> themselves.
            if closing and name != "think":
                problems.append(f"Open </{name}> with <{name}>.")
            opened = None if closing else tag
        position = tag.end()
    if opened:
        problems.append(f"Close <{opened[2]}> with </{opened[2]}>.")
    elif loose := text[position:].strip():
        yield "think", "", loose


def _read_reflection(attributes: str, body: str, problems: list[str]) -> Reflection:
    values = dict(_ATTRIBUTE.findall(attributes))
    reflection = Reflection(values.get("verdict", ""), values.get("next"), body)
    if reflection.verdict not in REVIEW_VERDICTS:
        if reflection.verdict not in VERDICTS:
            problems.append(f"Set verdict to one of: {', '.join(VERDICTS)}.")
        if reflection.next not in NEXT_MOVES:
            problems.append(f"Set next to one of: {', '.join(NEXT_MOVES)}.")
    return reflection


def _read_call(body: str) -> Call:
    try:
        value = json.loads(body, parse_constant=_refuse_constant, parse_float=_finite_float)
        _check_content(value, MAX_NESTING)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)[:80]
        return Call("", problem=f"The call is not valid JSON ({reason}). Write {CALL_FORM}")
    if isinstance(value, dict) and set(value) <= {"name", "arguments"}:
        name, arguments = value.get("name"), value.get("arguments", {})
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, arguments)
    return Call("", problem=f"A call has a name and an object of arguments. Write {CALL_FORM}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _finite_float(literal: str) -> float:
    if abs(number := float(literal)) == float("inf"):
        raise ValueError("a number is too large")
    return number


def _check_content(value: Any, depth_left: int) -> None:
    if isinstance(value, str) and value != _encodable(value):
        raise ValueError("half of a surrogate pair")
    if isinstance(value, dict | list):
        if not depth_left:
            raise ValueError(f"nested more than {MAX_NESTING} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_content(item, depth_left - 1)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _without_tags(text: str) -> str:
    return _TAG_START.sub("(", _TAG.sub(r"(\1\2)", text))
