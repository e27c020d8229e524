"""The column `follow_ups`: what the user says after the first answer, with each turn's labels."""

from collections.abc import Callable
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.custom.rows import as_text, is_blank, structure
from reflectgym.episode import FollowUp, Need

COLUMN = "follow_ups"
FIELDS = ("question", "answer", "calls", "tools")
FORM = '[{"question": "TEXT", "answer": "TEXT"}]'


def follow_up_cells(value: Any) -> list[dict[str, Any]]:
    """Each follow-up's fields. A ValueError says what is wrong with them."""
    if is_blank(value) or (isinstance(value, str) and value.strip() == "[]"):
        return []
    items = structure(value, COLUMN)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"its {COLUMN} are {value!r:.60}. Write {FORM}, or rename the column.")
    for item in items:
        if other := next((name for name in item if name not in FIELDS), None):
            raise ValueError(f"a follow-up has {other}. Its fields are: {', '.join(FIELDS)}.")
    return items


def read_follow_ups(
    cells: list[dict[str, Any]], read_answers: Callable[[Any], list[str]]
) -> tuple[FollowUp, ...]:
    """The follow-ups. Only the last must have an answer."""
    follow_ups = []
    for cell in cells:
        answers = [] if is_blank(cell.get("answer")) else read_answers(cell["answer"])
        tools = [] if is_blank(cell.get("tools")) else cell["tools"]
        names = (
            as_text(name, "follow-up's tool") for name in (tools if isinstance(tools, list) else [tools])
        )
        question = as_text(cell.get("question"), "follow-up's question")
        follow_ups.append(FollowUp(question, tuple(answers), tuple(names)))
    if follow_ups and not follow_ups[-1].answers:
        raise ValueError("its last follow-up has no answer. Fill it in.")
    return tuple(follow_ups)


def needs_by_turn(turns: list[list[Call] | None]) -> tuple[Need, ...] | None:
    """The needs of each turn's gold calls, or None if no turn has any label."""
    if all(calls is None for calls in turns):
        return None
    if None in turns:
        raise ValueError("only some of its turns have calls. Write [] for a turn that needs none.")
    return tuple(Need(call, turn=turn) for turn, calls in enumerate(turns) for call in calls or ())
