"""The rows of a user's file, whatever its format, with their fields named in snake case."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Self, TypeVar

from reflectgym.errors import InputError
from reflectgym.io.files import RECORD_SUFFIXES, read_records, suffix_of
from reflectgym.io.tables import TABLE_SUFFIXES, read_table

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"np\.\w+\((?:{_QUOTED}|[-+.\w]+)\)|{_QUOTED}|[-+]?\.?\d[-+.\w]*+", re.DOTALL)
# NumPy prints an array with no commas, which Python would read as one long string.
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\]", re.DOTALL)
# Only a tuple that starts with text is a list: `(1, 2)` may be a point, and `('a')` is no tuple.
_TUPLE = re.compile(
    rf"\(\s*+(?:{_QUOTED}|np\.str_\((?:{_QUOTED})\))\s*+,\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\)", re.DOTALL
)
_OF_TEXTS = re.compile(r"""\[\s*(?:np\.str_\()?['"]""")


class WrittenFloat(float):
    """A JSON number that remembers its spelling: `1.10` is that text as an answer, and 1.1 as an argument."""

    written: str

    @classmethod
    def parse(cls, written: str) -> Self:
        number = cls(written)
        number.written = written
        return number


def is_missing(value: Any) -> bool:
    """Whether a cell has no value. pandas marks such a cell with the float NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, or holds only white space."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def as_text(value: Any, name: str) -> str:
    """One piece of text. A ValueError says why the cell of the column `name` is none."""
    if is_blank(value):
        raise ValueError(f"its {name} is empty. Fill it in, or remove the row.")
    if isinstance(value, WrittenFloat):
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


def is_list_of_texts(value: Any) -> bool:
    """Whether a cell is text that starts as a saved list or tuple of strings does."""
    text = value.strip() if isinstance(value, str) else ""
    return bool(_TUPLE.fullmatch(text) or (_OF_TEXTS.match(text) and text.endswith("]")))


def structure(value: Any, name: str) -> Any:
    """The list or object that JSON, pandas or NumPy saved as this text. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        if _FLAT_LIST.fullmatch(text) or _TUPLE.fullmatch(text):
            return [_item(written) for written in _ITEM.findall(text)]
        if re.match(r"""\[\s*(?:np\.str_\(|['"{\[])|\{\s*['"]""", text) and text.endswith(("]", "}")):
            return _literal(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"its {name} starts as a list, but is none: {text!r:.60}. Write it as JSON."
        ) from None
    return value


def _item(written: str) -> str:
    written = written.partition("(")[2][:-1] if written.startswith("np.") else written
    return _literal(written) if written[0] in "'\"" else written


def _literal(text: str) -> Any:
    try:
        return json.loads(text, parse_float=WrittenFloat.parse)
    except json.JSONDecodeError:
        # Python warns of an escape that it doesn't know, such as LaTeX's \sqrt, and keeps it as written.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(re.sub(r"\}\s*\n\s*\{", "}, {", text), mode="eval")
    if any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(tree)):
        raise ValueError("it was cut short when it was printed")
    return ast.literal_eval(tree)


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
        row = {
            "_".join(name.casefold().split()): None if is_missing(value) else value
            for name, value in fields.items()
        }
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
