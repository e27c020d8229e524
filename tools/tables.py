"""Reading CSV and TSV files as people and spreadsheets save them. Every cell stays text."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.files import read_text
from reflectgym.limits import MAX_ROW_CHARS, check_size
from reflectgym.progress import warn

SEPARATORS = ",\t;|"
HEADER_SEARCH_ROWS = 50

csv.field_size_limit(2**31 - 1)  # a passage can outgrow the default of 128 KB

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class MissingColumnsError(InputError):
    """No row near the top of a table has all the required names."""


def read_table(path: str | Path, required: Sequence[str] = ()) -> list[dict[str, str]]:
    """The rows under the header. A required column is keyed as `required` spells it."""
    path = Path(path).expanduser()
    text = read_text(path)
    tops = {separator: _top_rows(path, text, separator) for separator in SEPARATORS}
    separator, header_line = (
        _find_named_header(path, tops, required) if required else _find_header(path, tops)
    )
    (_, header), *body = (row for row in _rows(path, text, separator) if row[0] >= header_line)
    names = _column_names(path, header, required)
    named_width = max(number for number, name in enumerate(header, 1) if name.strip())
    padded = any(name != name.strip() for name in header[1:])
    records = []
    for line, cells in body:
        if cells == header:
            continue  # files joined end to end repeat it
        check_size(cells, MAX_ROW_CHARS, f"Line {line} of {path}")
        if len(cells) < named_width or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {len(names)}. "
                f"Give each row one cell a column, with quotes around a cell that holds {separator!r}."
            )
        cells = [cell.strip() if padded else cell for cell in cells] + [""] * (len(names) - len(cells))
        records.append(dict(zip(names, cells, strict=False)))
    unnamed = [name for name, written in zip(names, header, strict=True) if not written.strip()]
    empty = {name for name in unnamed if not any(record[name].strip() for record in records)}
    return [{name: cell for name, cell in record.items() if name not in empty} for record in records]


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    # `a, "b, c"` is typed by hand, and its quotes count only if the space before them is skipped.
    spaced = separator != "\t" and f"{separator} " in text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'Line {line} of {path} has a stray quote ({error}). Quote the whole cell, with "" for each ".'
        ) from error


def _top_rows(path: Path, text: str, separator: str) -> list[Row]:
    rows = []
    # A wrong separator trips over quotes. The right one's faults are reported when the whole file is read.
    with suppress(InputError):
        for row in islice(_rows(path, text, separator), HEADER_SEARCH_ROWS):
            rows.append(row)
    return rows


def match_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing, underscores or how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def _find_named_header(path: Path, tops: dict[str, list[Row]], required: Sequence[str]) -> tuple[str, int]:
    def missing(cells: list[str]) -> list[str]:
        return [name for name in required if match_key(name) not in map(match_key, cells)]

    rows = [(separator, line, cells) for separator, top in tops.items() for line, cells in top]
    if not rows:
        raise InputError(f"{path} has no rows that can be read. Check that it is CSV or TSV.")
    separator, line, cells = min(rows, key=lambda row: (len(missing(row[2])), row[1], -len(row[2])))
    if absent := missing(cells):
        raise MissingColumnsError(
            f"{path} has no column named {' or '.join(absent)}. Line {line} has: {', '.join(cells)[:200]}. "
            f"Give it a header row with {', '.join(required)}."
        )
    return separator, line


def _find_header(path: Path, tops: dict[str, list[Row]]) -> tuple[str, int]:
    """The separator that gives most rows one width, and the first row that fills most of that width."""
    fits = {}
    for separator, top in tops.items():
        if widths := Counter(len(cells) for _, cells in top):
            width = max(widths, key=lambda width: (widths[width], width))
            split_rows = len(top) - widths[1] if width > 1 else 0
            fits[separator] = (split_rows, widths[width], width)
    if not fits:
        raise InputError(f"{path} has no rows that can be read. Check that it is CSV or TSV.")
    separator = max(fits, key=lambda separator: fits[separator])
    top = tops[separator]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    for index, (line, cells) in enumerate(top):
        has_index_column = not cells[0].strip() and filled[index] == len(cells) - 1
        # A short row with the data right under it is a faulty header, and the data must not take its place.
        stands_apart = len(cells) < fits[separator][2] and all(later != line + 1 for later, _ in top)
        if not stands_apart and (2 * filled[index] > max(filled) or has_index_column):
            if index:
                warn(f"Took line {line} of {path} as its header, and left out the lines above it.")
            return separator, line
    return separator, top[0][0]


def _column_names(path: Path, header: list[str], required: Sequence[str]) -> list[str]:
    spellings = {match_key(name): name for name in required}
    names = [
        spellings.get(match_key(name), name.strip() or f"column {n}") for n, name in enumerate(header, 1)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}. Rename one.")
    return names
