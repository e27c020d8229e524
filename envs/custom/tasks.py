"""Reading the user's tasks. An answer stays the text that the file has, and no column is dropped."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.envs.custom.choices import Choices, choice_columns, gold_letter, read_choices, shared_ways
from reflectgym.envs.custom.follow_ups import COLUMN, follow_up_cells, needs_by_turn, read_follow_ups
from reflectgym.envs.custom.rows import (
    Row,
    WrittenFloat,
    as_text,
    each_row,
    is_blank,
    is_list_of_texts,
    is_missing,
    read_user_rows,
    structure,
)
from reflectgym.envs.data.env import BARE_QUESTION
from reflectgym.episode import FollowUp, Task
from reflectgym.io.files import suffix_of
from reflectgym.io.tables import TABLE_SUFFIXES
from reflectgym.progress import note
from reflectgym.rewards.grading.text import LETTERS

QUESTION_COLUMNS = ("question", "prompt", "problem", "query", "messages")
ANSWER_COLUMNS = (
    *("answer", "answers", "golden_answers", "gold_answer", "correct_answer", "expected_answer"),
    *("final_answer", "ground_truth", "answerkey", "answer_key", "target", "reward_model"),
)
ALIAS_COLUMNS = ("answer_aliases", "aliases", "accepted_answers", "alternative_answers", "golden_answers")
CONTEXT_COLUMNS = ("context", "contexts", "passage")
CALL_COLUMNS = ("calls", "gold_calls", "tool_calls")
CALLS_FORM = '[{"name": "TOOL", "arguments": {"KEY": "VALUE"}}]'
OWN_FIELDS = ("split", "choices", "identity", BARE_QUESTION)  # of `task.extra`
MOST_TAG_VALUES, LONGEST_TAG = 20, 60
NO_TAG = "(blank)"


@dataclass
class _Draft:
    """A row's question and answers, and the columns that are still to be read."""

    question: str
    answers: list[str]
    rest: Row
    choices: Choices | None = None
    follow_ups: tuple[FollowUp, ...] = ()
    later_calls: list[Any] = field(default_factory=list)

    @property
    def gold(self) -> str:
        """It is empty where the first turn only leads up to a follow-up."""
        return self.answers[0] if self.answers else ""


def read_tasks(file: Path, floats_allowed: bool) -> list[Task]:
    """Read a file's tasks. `extra` holds the columns with no role, and `split` if the file names one."""
    rows = read_user_rows(file, [QUESTION_COLUMNS, (*ANSWER_COLUMNS, "messages")])
    # A table has no other way to hold a list. Elsewhere, text is text unless the whole column was saved so.
    saved_lists = [is_list_of_texts(row.get(_first(row, ANSWER_COLUMNS) or "")) for row in rows]
    lists = any(saved_lists) if suffix_of(file) in TABLE_SUFFIXES else all(saved_lists)
    drafts = each_row(file, rows, lambda _, row: _draft(dict(row), lists, floats_allowed))
    if lists:
        note(f"{sum(saved_lists)} answers of {file} are lists. Each item of a list is an accepted answer.")
    columns = choice_columns([draft.rest for draft in drafts], [draft.gold for draft in drafts])
    for draft, choices in zip(
        drafts, each_row(file, rows, lambda _, row: read_choices(row, columns)), strict=True
    ):
        draft.choices = choices
        draft.rest = {name: value for name, value in draft.rest.items() if name not in columns}
    ways = shared_ways([(draft.choices, draft.gold) for draft in drafts if draft.choices])
    return each_row(file, rows, lambda number, _: _task(file, number, drafts[number - 1], ways))


def user_columns(task: Task) -> dict[str, Any]:
    """The columns of a task's row that have no role in the environment."""
    return {name: value for name, value in task.extra.items() if name not in OWN_FIELDS}


def with_tags(splits: Mapping[str, list[Task]]) -> dict[str, list[Task]]:
    """Each column whose few, short values sort the tasks into groups becomes a tag."""
    tasks = [task for split in splits.values() for task in split]
    values: dict[str, list[str]] = defaultdict(list)
    for task in tasks:
        for name, value in user_columns(task).items():
            values[name].append(_tag(value))
    if values:
        note(f"The policy is not shown these columns, which rewards find in task.extra: {', '.join(values)}.")
    names = [
        name
        for name, found in values.items()
        if len(set(found)) <= min(MOST_TAG_VALUES, len(tasks) - 1)
        and set(found) != {NO_TAG}
        and all(0 < len(value) <= LONGEST_TAG for value in found)
    ]
    return {
        split: [replace(task, tags={name: _tag(task.extra.get(name)) for name in names}) for task in members]
        for split, members in splits.items()
    }


def _tag(value: Any) -> str:
    """Empty for a value that can be no tag."""
    if is_blank(value):
        return NO_TAG
    return "" if isinstance(value, list | dict | bytes) else " ".join(str(value).split())


def _first(row: Row, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in row), None)


def _only(row: Row, names: Sequence[str]) -> str | None:
    """The column of a role. Its plainest name decides between several, and nothing else does."""
    found = [name for name in names if name in row]
    if len(found) > 1 and found[0] != names[0] and any(row[name] != row[found[0]] for name in found):
        raise ValueError(f"its {names[0]} may be {' or '.join(found)}. Rename the right one to {names[0]}.")
    return found[0] if found else None


def _draft(row: Row, lists: bool, floats_allowed: bool) -> _Draft:
    asked = _only(row, QUESTION_COLUMNS[:-1]) or "messages"
    question, reply = _question(row.pop(asked), asked)
    if "answer" in row and "answers" in row:
        raise ValueError("it has both answer and answers. Rename answers to answer_aliases, or to choices.")
    if answered := _only(row, ANSWER_COLUMNS):
        value = row[answered] if answered == "reward_model" else row.pop(answered)
        row |= {} if reply is None else {"reply": reply}
    elif (value := reply) is None:
        raise ValueError("it has no answer. Add that column, or end its messages with the assistant's.")
    if answered not in ("answer", None) and (answered.endswith("answers") or answered == "reward_model"):
        value = structure(value, answered)
    elif lists and is_list_of_texts(value):
        value = structure(value, "answer")
    elif isinstance(value, list) and len(value) > 1 and not any(isinstance(one, str) for one in value):
        raise ValueError(
            f"its answer {value!r:.40} may be one answer or several. "
            "Write it as one piece of text, or write each accepted answer as text."
        )
    later = follow_up_cells(row.pop(COLUMN, None))
    follow_ups = read_follow_ups(later, lambda one: _answers(one, "follow-up's answer", floats_allowed))
    answers = [] if later and is_blank(value) else _answers(value, "answer", floats_allowed)
    if not answers and not later:
        raise ValueError("its answer is empty. Fill it in, or remove the row.")
    for name in ALIAS_COLUMNS:
        answers += _aliases(row.pop(name, None), name, floats_allowed)
    calls = [cell.get("calls") for cell in later]
    return _Draft(question, list(dict.fromkeys(answers)), row, None, follow_ups, calls)


def _question(value: Any, name: str) -> tuple[str, str | None]:
    """The question, and the assistant's reply where a chat ends with one."""
    if name == "messages" or (
        isinstance(value, str) and re.match(r"""\s*\[\s*\{['"](role|content)['"]""", value)
    ):
        value = structure(value, name)
    if not isinstance(value, list):
        return as_text(value, name), None
    messages = [_message(one, name) for one in value]
    reply = messages.pop()[1] if messages and messages[-1][0] == "assistant" else None
    if not messages or messages[-1][0] != "user":
        raise ValueError(f"its {name} has no user's message to answer. End it with one.")
    return "\n".join(text if role == "user" else f"({role}) {text}" for role, text in messages), reply


def _message(message: Any, name: str) -> tuple[str, str]:
    match message:
        case {"role": "tool"} | {"tool_calls": [_, *_]}:
            raise ValueError(f"its {name} holds calls to tools. Move those to a column named calls.")
        case {"role": str(role), "content": str(text)}:
            return role, text.strip()
        case {"role": str(role), "content": list(parts)} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return role, "\n".join(part["text"] for part in parts).strip()
    raise ValueError(
        f'its {name} holds {message!r:.60}. Write text, or [{{"role": "user", "content": "TEXT"}}].'
    )


def _answers(value: Any, name: str, floats_allowed: bool) -> list[str]:
    match value:
        case list():
            return [_answer(one, name, floats_allowed) for one in value if not is_blank(one)]
        # As TriviaQA, SQuAD and verl hold them.
        case {"value": first, "aliases": list(aliases)}:
            return _answers([first, *aliases], name, floats_allowed)
        case {"text": inner} | {"ground_truth": inner} | {"target": inner}:
            return _answers(inner, name, floats_allowed)
    return [_answer(value, name, floats_allowed)]


def _answer(value: Any, name: str, floats_allowed: bool) -> str:
    if floats_allowed and type(value) is float and Decimal(value).is_finite():
        return format(Decimal(repr(value)), "f")
    return as_text(value, name)


def _aliases(value: Any, name: str, floats_allowed: bool) -> list[str]:
    if is_blank(value):
        return []
    value = structure(value, name)
    if isinstance(value, str) and re.search(r"[|;\n]|,(?!\d)", value.strip()):
        raise ValueError(f'its {name} {value!r:.60} may be one answer or several. Write ["FIRST", "SECOND"].')
    return _answers(value, name, floats_allowed)


def _task(file: Path, number: int, draft: _Draft, ways: set[str]) -> Task:
    rest, answers = draft.rest, draft.answers
    task_id = as_text(rest.pop("id"), "id") if "id" in rest else f"{file.name.partition('.')[0]}-{number}"
    called = _first(rest, CALL_COLUMNS)
    calls = _calls(rest.pop(called), suffix_of(file)) if called else None
    own: dict[str, Any] = {"split": as_text(rest.pop("split"), "split").casefold()} if "split" in rest else {}
    contexts = [_context(rest.pop(name)) for name in CONTEXT_COLUMNS if name in rest]
    lines = [draft.question, *(f"Context: {text}" for text in contexts if text)]
    if draft.follow_ups:
        if draft.choices:
            raise ValueError(f"it has both choices and {COLUMN}. Write the choices into its question.")
        # Conversations may well open alike.
        own["identity"] = "\n|".join([*lines, *(later.question for later in draft.follow_ups)])
    elif len(lines) > 1 or draft.choices:
        # A copy of a question may list its choices in another order.
        texts = sorted(draft.choices.texts, key=str.casefold) if draft.choices else []
        own |= {"identity": "\n|".join([*lines, *texts]), BARE_QUESTION: draft.question}
    if draft.choices:
        own["choices"] = list(draft.choices.texts)
        lines.append(
            "Options: " + " ".join(f"({n}) {text}" for n, text in zip(LETTERS, own["choices"], strict=False))
        )
        answers = _lettered(answers, draft.choices, ways)
    columns = {f"{name}_" if name in OWN_FIELDS else name: _plain(value) for name, value in rest.items()}
    needs = needs_by_turn([calls, *(_calls(value, suffix_of(file)) for value in draft.later_calls)])
    return Task(
        task_id, "\n".join(lines), tuple(answers), needs, extra=columns | own, follow_ups=draft.follow_ups
    )


def _lettered(answers: list[str], choices: Choices, ways: set[str]) -> list[str]:
    """The right choice's letter, and then the aliases that name no choice."""
    letter = gold_letter(choices, answers[0], ways)
    named = {alias: choices.readings(alias).values() for alias in answers[1:]}
    if any(indexes and LETTERS.index(letter) not in indexes for indexes in named.values()):
        raise ValueError(f"its answers {answers!r:.60} name several choices. Give it one right choice.")
    return [letter, *(alias for alias, indexes in named.items() if not indexes)]


def _context(value: Any) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(part, str) or is_missing(part) for part in value):
        return "\n".join(part for part in value if isinstance(part, str)).strip()
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, WrittenFloat) else value


def _calls(value: Any, suffix: str) -> list[Call] | None:
    """None for a task with no label. An empty list says that the task needs no call."""
    if is_blank(value):
        return None
    try:
        # Through JSON, so that numbers are plain floats again.
        items = json.loads(json.dumps(structure(value, "calls")))
        # Parquet gives every call the arguments of all calls, with nulls for those that it lacks.
        padded = suffix == ".parquet" and not isinstance(value, str)
        calls = [
            _call(item.get("function", item), padded)
            for item in (items if isinstance(items, list) else [items])
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"its calls can't be read. Write them as JSON: {CALLS_FORM}") from None
    # No policy could make a call that the grammar refuses, such as one with NaN.
    for call in calls:
        written = parse_action(write_action(calls=[call]))
        if problem := written.calls[0].problem if written.calls else written.problems[0]:
            raise ValueError(f"its call to {call.name} can't be made. {problem}")
    return calls


def _call(item: dict[str, Any], padded: bool) -> Call:
    if not isinstance(item["name"], str) or item.keys() - {"name", "arguments", "id", "type"}:
        raise ValueError
    arguments = item.get("arguments") or {}
    if isinstance(arguments, str):
        return Call(item["name"], dict(json.loads(arguments).items()))
    return Call(
        item["name"], {key: value for key, value in arguments.items() if value is not None or not padded}
    )
