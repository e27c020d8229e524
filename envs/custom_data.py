"""Reading the user's tasks and passages. An answer stays the text that the file has."""

import json
from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Self, TypeVar

from reflectgym.actions import Call, parse_action, write_action
from reflectgym.episode import Need, Task
from reflectgym.errors import InputError
from reflectgym.files import RECORD_SUFFIXES, read_records, read_text, suffix_of
from reflectgym.tools.corpus import Passage
from reflectgym.tools.tables import read_table

T = TypeVar("T")

SUFFIXES = (".csv", ".tsv", *RECORD_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".md")
CALL_COLUMNS = ("calls", "gold_calls", "tool_calls")
CALLS_FORM = '[{"name": "TOOL", "arguments": {"KEY": "VALUE"}}]'


class _WrittenFloat(float):
    """A JSON number that remembers its spelling: `1.10` is that text as an answer, and 1.1 as an argument."""

    written: str

    @classmethod
    def parse(cls, written: str) -> Self:
        number = cls(written)
        number.written = written
        return number


def read_tasks(file: Path, floats_allowed: bool) -> list[Task]:
    """Where the file names a task's split, that is in `extra["split"]`."""
    stem = file.name.partition(".")[0]

    def task(number: int, row: dict[str, Any]) -> Task:
        calls = next((_calls(row[name], suffix_of(file)) for name in CALL_COLUMNS if name in row), None)
        answer = row["answer"]
        if floats_allowed and type(answer) is float and Decimal(answer).is_finite():
            row = {**row, "answer": format(Decimal(repr(answer)), "f")}
        return Task(
            id=_text(row, "id") if "id" in row else f"{stem}-{number}",
            question=_text(row, "question"),
            answers=(_text(row, "answer"),),
            needs=None if calls is None else tuple(map(Need, calls)),
            extra={"split": _text(row, "split").casefold()} if "split" in row else {},
        )

    return _read(file, ("question", "answer"), task)


def read_passages(path: Path) -> list[Passage]:
    """A table with `text` and perhaps `title`; or text files, whose paragraphs are titled by the file."""
    if path.is_dir():
        files = [
            file for file in sorted(path.rglob("[!.]*")) if suffix_of(file) in (*SUFFIXES, *TEXT_SUFFIXES)
        ]
        passages = [passage for file in files if file.is_file() for passage in read_passages(file)]
    elif suffix_of(path) in TEXT_SUFFIXES:
        lines = [" ".join(line.split()) or "\n" for line in read_text(path).splitlines()]
        title = Path(path.name.removesuffix(".gz")).stem
        passages = [Passage(title, text.strip()) for text in " ".join(lines).split("\n") if text.strip()]
    else:
        passages = _read(path, ("text",), _passage)
    if not passages:
        raise InputError(
            f"env.corpus={path} has no passages. Give a table with a text column, or text files."
        )
    return passages


def _passage(number: int, row: dict[str, Any]) -> Passage:
    titles = (_text(row, name) for name in ("title", "id", "_id") if not _is_blank(row.get(name)))
    return Passage(next(titles, f"Passage {number}"), " ".join(_text(row, "text").split()))


def _read(file: Path, required: Sequence[str], read_row: Callable[[int, dict[str, Any]], T]) -> list[T]:
    if suffix_of(file) not in SUFFIXES:
        raise InputError(f"Can't tell the format of {file}. Save it as one of: {', '.join(SUFFIXES)}.")
    is_table = suffix_of(file) not in RECORD_SUFFIXES
    rows = read_table(file, required) if is_table else read_records(file, parse_float=_WrittenFloat.parse)
    if not rows:
        raise InputError(f"{file} has a header and no rows.")
    items = []
    for number, written in enumerate(rows, 1):
        row = {"_".join(name.casefold().split()): value for name, value in written.items()}
        if len(row) < len(written):
            raise InputError(f"Row {number} of {file} has two fields of one name. Rename one.")
        if missing := [name for name in required if name not in row]:
            raise InputError(
                f"Row {number} of {file} has no {missing[0]}, only: {', '.join(written)[:200]}. "
                f"Give each row {' and '.join(required)}."
            )
        try:
            items.append(read_row(number, row))
        except ValueError as error:
            raise InputError(f"Row {number} of {file}: {error}") from error
    return items


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(row: dict[str, Any], name: str) -> str:
    value = row[name]
    if _is_blank(value):
        raise ValueError(f"its {name} is empty. Fill it in, or remove the row.")
    if isinstance(value, _WrittenFloat):
        return value.written
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str | int | Decimal | date):
        return str(value).strip()
    if isinstance(value, float):
        hint = ", or set env.match=number" if name == "answer" else ""
        raise ValueError(
            f"its {name} is the float {value}, which has lost its spelling. Store it as text{hint}."
        )
    raise ValueError(f"its {name} is {value!r:.40}. Write it as one piece of text.")


def _calls(value: Any, suffix: str) -> list[Call] | None:
    """None for a task with no label. An empty list says that the task needs no call."""
    if _is_blank(value):
        return None
    try:
        # Through JSON, so that numbers are plain floats again.
        items = json.loads(value if isinstance(value, str) else json.dumps(value))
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
