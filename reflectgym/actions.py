"""The action grammar: a plan, a reflection, a thought, and then calls or an answer."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

VERDICTS = ("useful", "useless", "error")
REVIEW_VERDICTS = ("right", "wrong")
NEXT_MOVES = ("continue", "retry", "fix_arguments", "switch_tool", "finish")
TAG_NAMES = ("plan", "reflect", "think", "tool_call", "answer")
CALL_FORM = '<tool_call>{"name": "TOOL", "arguments": {"KEY": "VALUE"}}</tool_call>'

MAX_ACTION_CHARS = 100_000
MAX_THOUGHT_CHARS = 1_000_000  # of a reasoning model's thought, which comes before all that
MAX_CALLS = 32
MAX_NESTING = 50
THINK, END_THINK = "<think>", "</think>"
TOO_MANY_CALLS = f"Make at most {MAX_CALLS} calls in one action."
_MOST_DECODED = 4 * MAX_CALLS  # a failed decoding may read the whole text, so their number is bounded

_TAG = re.compile(rf"<(/?)({'|'.join(TAG_NAMES)})(\s[^<>]{{0,200}})?>")
# Replacing a whole tag can complete one around it, as in "<plan a<answer>b>". Replacing every start can't.
_TAG_START = re.compile(rf"<(?=/?({'|'.join(TAG_NAMES)})[\s>])")
_OBJECT_START = re.compile(r"\s*\{")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']?(\w+)""")


@dataclass(frozen=True)
class Call:
    """One call of a tool, as the policy wrote it."""

    name: str
    """The tool's name. It is empty if the call could not be read."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments by name, as JSON values."""
    problem: str | None = None
    """Why the call could not be read, or None."""


@dataclass(frozen=True)
class Reflection:
    """The policy's judgement of its last results, or of its answer."""

    verdict: str
    """`useful`, `useless` or `error` for results, and `right` or `wrong` for an answer."""
    next: str | None = None
    """`continue`, `retry`, `fix_arguments`, `switch_tool` or `finish`. A review has none."""
    text: str = ""
    """The reason that the policy gave."""


@dataclass(frozen=True)
class Action:
    """One turn of the policy, split into the parts of the grammar."""

    text: str
    """All that the policy wrote."""
    plan: str | None = None
    """The text in `<plan>`, if there is one."""
    reflection: Reflection | None = None
    """What `<reflect>` says, if there is one."""
    thought: str = ""
    """The text in `<think>`, and any outside the tags."""
    calls: tuple[Call, ...] = ()
    """The calls, in order."""
    answer: str | None = None
    """The text in `<answer>`, if there is one."""
    problems: tuple[str, ...] = ()
    """Each break of the grammar, worded as what to mend."""


def write_action(
    *,
    plan: str | None = None,
    reflection: Reflection | None = None,
    thought: str = "",
    calls: Sequence[Call] = (),
    answer: str | None = None,
) -> str:
    """Write an action in the grammar. Tags inside its parts are escaped.

    Args:
        plan: The plan for the whole task.
        reflection: A judgement of the last results, or of the answer.
        thought: The reasoning before the calls or the answer.
        calls: The calls to make.
        answer: The final answer. Give this or `calls`.

    Returns:
        The text to pass to an environment's `step`.
    """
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


def with_thought(thought: str, reply: str) -> str:
    """A reply, after the reasoning that came apart from it."""
    quoted = re.sub(r"<(?=/?think[\s>])", "(", thought)
    return f"{THINK}{quoted}{END_THINK}\n{reply}"


def without_thought(text: str) -> str:
    """What a reply says outside <think>. A thought that was cut off takes the rest of the text."""
    start: int | None = end.end() if (end := _end_of_opened_thought(text)) else 0
    said = []
    for tag in _tags(text, start or 0):
        if tag[2] == "think" and tag[1] and start is None:
            start = tag.end()
        elif tag[2] == "think" and not tag[1] and start is not None:
            said.append(text[start : tag.start()])
            start = None
    rest = "".join(said if start is None else [*said, text[start:]])
    return text if rest == text else rest.strip()


def closes_a_thought(text: str) -> bool:
    """Whether a reply closes a thought that its chat template opened."""
    return _end_of_opened_thought(text) is not None


def parse_action(text: str) -> Action:
    """Read any string as an action, in linear time.

    Args:
        text: What the policy wrote.

    Returns:
        Its parts. What breaks the grammar goes into `problems`, and nothing is raised.
    """
    if len(text) - max(0, text.find(END_THINK, 0, MAX_THOUGHT_CHARS)) > MAX_ACTION_CHARS:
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
        problems.append(TOO_MANY_CALLS)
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


def _tags(text: str, position: int = 0) -> Iterator[re.Match[str]]:
    """Every tag but those that a call's JSON quotes."""
    decoder, decoded = json.JSONDecoder(strict=False), 0
    while tag := _TAG.search(text, position):
        yield tag
        position = tag.end()
        body = _OBJECT_START.match(text, position) if tag[2] == "tool_call" and not tag[1] else None
        if body and decoded < _MOST_DECODED:
            decoded += 1
            with suppress(ValueError, RecursionError):  # `_read_call` says what is wrong with it
                _, position = decoder.raw_decode(text, body.end() - 1)


def _end_of_opened_thought(text: str) -> re.Match[str] | None:
    """Some chat templates open <think> themselves, so that a reply only closes it."""
    first = next((tag for tag in _tags(text) if tag[2] == "think"), None)
    return first if first and first[1] else None


def _blocks(text: str, problems: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yield (tag name, attributes, body). Text outside any tag is a thought."""
    opened: re.Match[str] | None = None
    position = 0
    if end := _end_of_opened_thought(text):
        yield "think", "", text[: end.start()].strip()
        position = end.end()
    for tag in _tags(text, position):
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
