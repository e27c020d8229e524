"""The rows of a user's file, whatever its format, with their fields named in snake case."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from reflectgym.envs.cells import WrittenFloat
from reflectgym.errors import InputError
from reflectgym.files import RECORD_SUFFIXES, read_records, suffix_of
from reflectgym.tools.tables import TABLE_SUFFIXES, read_table

T = TypeVar("T")
Row = dict[str, Any]

SUFFIXES = (*TABLE_SUFFIXES, *RECORD_SUFFIXES)


def read_user_rows(file: Path, required: Sequence[tuple[str, ...]], also: Sequence[str] = ()) -> list[Row]:
    """Each row has a field of each tuple in `required`. `also` lists the other formats that would do."""
    if suffix_of(file) not in SUFFIXES:
        raise InputError(
            f"Can't tell the format of {file}. Save it as one of: {', '.join([*SUFFIXES, *also])}."
        )
    written: Sequence[Row]
    if suffix_of(file) in TABLE_SUFFIXES:
        written = read_table(file, required)
    else:
        written = read_records(file, WrittenFloat.parse, required[0])
    if not written:
        raise InputError(f"{file} has a header and no rows.")
    rows = []
    for number, fields in enumerate(written, 1):
        row = {"_".join(name.casefold().split()): value for name, value in fields.items()}
        if len(row) < len(fields):
            raise InputError(f"Row {number} of {file} has two fields of one name. Rename one.")
        if missing := [names[0] for names in required if row.keys().isdisjoint(names)]:
            raise InputError(
                f"Row {number} of {file} has no {missing[0]}, only: {', '.join(fields)[:200]}. "
                f"Give each row {' and '.join(names[0] for names in required)}."
            )
        rows.append(row)
    return rows


def each_row(file: Path, rows: Sequence[Row], read_row: Callable[[int, Row], T]) -> list[T]:
    """Apply `read_row` to each row and its number. Its ValueError is reported with the row and the file."""
    items = []
    for number, row in enumerate(rows, 1):
        try:
            items.append(read_row(number, row))
        except ValueError as error:
            raise InputError(f"Row {number} of {file}: {error}") from error
    return items
