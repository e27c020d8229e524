"""Reading CSV, TSV and Excel files as people and spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.files import (
    MAX_FILE_CHARS,
    MAX_ROW_CHARS,
    check_size,
    open_text,
    read_bytes,
    suffix_of,
    too_large,
)
from reflectgym.progress import warn

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')  # the parts of a number format that place no digit
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """The rows that hold anything, of each sheet that has some. A sheet's rows are equally wide."""
    from openpyxl import load_workbook

    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_CHARS:
                raise too_large(f"{path}, unpacked,", MAX_FILE_CHARS)
        # Only the second reading tells an empty cell from a formula whose value was never saved.
        with (
            closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            sheets = {
                one.title: list(_sheet_rows(path, one, formulas[one.title])) for one in values.worksheets
            }
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise InputError(f"{path} is not an Excel workbook ({error}). Save it as .xlsx or CSV.") from error
    return {title: _equally_wide(rows) for title, rows in sheets.items() if rows}


def _sheet_rows(path: Path, values: Any, formulas: Any) -> Iterator[Row]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs record a smaller size than they write
    for line, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        for cell, source in zip(row, written, strict=True):
            if cell.value is None and source.data_type == "f" and cell.data_type != "str":
                raise InputError(
                    f"Cell {source.coordinate} of {path} is a formula with no saved value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
            if cell.data_type == "e" and source.data_type == "f":
                raise InputError(
                    f"The formula in cell {cell.coordinate} of {path} gives {cell.value}. Fix it."
                )
        cells = [_text(cell) for cell in row]
        if any(cell.strip() for cell in cells):
            yield line, cells


def _equally_wide(rows: list[Row]) -> list[Row]:
    width = max(len(cells) for _, cells in rows)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, _LITERALS.sub("", cell.number_format).partition(";")[0])
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)


def _number(value: float, number_format: str) -> str:
    """With the zeros and the percent sign that the sheet shows, as in 007, 1.10 and 5%. Never rounded."""
    # Excel keeps 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    percent = "%" if "%" in number_format else ""
    whole, _, decimals = f"{number.scaleb(2) if percent else number:f}".partition(".")
    if shown := _DIGITS.search(number_format):
        whole, decimals = whole.zfill(len(shown[1]) + (number < 0)), decimals.ljust(len(shown[2] or ""), "0")
    return f"{whole}.{decimals}{percent}" if decimals else f"{whole}{percent}"


TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
SEPARATORS = ",\t;|"
HEADER_SEARCH_ROWS = 50

csv.field_size_limit(2**31 - 1)  # a passage can outgrow the default of 128 KB

Required = Sequence[str | tuple[str, ...]]  # a tuple holds the names that one column may have


class MissingColumnsError(InputError):
    """No row near the top of a table has all the required names."""


class _RowError(InputError):
    """A fault that may only come of trying the wrong separator."""


def read_table(path: str | Path, required: Required = ()) -> list[dict[str, str]]:
    """The rows under the header. A required column is keyed as `required` spells it."""
    path = Path(path).expanduser()
    if suffix_of(path) == ".xlsx":
        separator, header_line, rows = _read_workbook(path, required)
    else:
        tops = {separator: _top_rows(path, separator) for separator in SEPARATORS}
        separator, header_line = _locate_header(path, tops, required)
        rows = list(_rows(path, separator))
    if any(line < header_line and not cells[0].startswith("sep=") for line, cells in rows):
        warn(f"Took line {header_line} of {path} as its header, and left out the lines above it.")
    (_, header), *body = (row for row in rows if row[0] >= header_line)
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


def _read_workbook(path: Path, required: Required) -> tuple[str, int, list[Row]]:
    """The one sheet that has the required columns, and the line of its header."""
    sheets, headers, faults = read_sheets(path), {}, []
    # With no names to look for, a sheet of one row or one column is taken for notes.
    grids = {title: rows for title, rows in sheets.items() if len(rows) > 1 and len(rows[0][1]) > 1}
    for title, rows in (grids if grids and not required else sheets).items():
        try:
            headers[title] = _locate_header(path, {",": rows[:HEADER_SEARCH_ROWS]}, required)
        except MissingColumnsError as error:
            faults.append(error)
    if not headers:
        raise faults[0] if faults else InputError(f"{path} has no rows.")
    if len(headers) > 1:
        raise InputError(
            f"{path} has a table on each of the sheets {', '.join(headers)}. Give each its own file."
        )
    ((title, header),) = headers.items()
    if others := [other for other in sheets if other != title]:
        warn(f"Read the sheet {title} of {path}. These other sheets are not read: {', '.join(others)}.")
    return *header, sheets[title]


def _rows(path: Path, separator: str) -> Iterator[Row]:
    line, size = 1, 0  # of the row that is being read

    def lines(texts: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for text in texts:
            if (size := size + len(text)) > MAX_ROW_CHARS:
                error = too_large(f"Line {line} of {path}", MAX_ROW_CHARS)
                raise error if len(text) > MAX_ROW_CHARS else _RowError(str(error))
            yield text

    with open_text(path) as file:
        first = file.read(1 << 16).lstrip().partition("\n")[0]
    # `a, "b, c"` is typed by hand, and its quotes count only if the space before them is skipped.
    spaced = separator != "\t" and f"{separator} " in first
    with open_text(path) as file:
        texts = iter(lambda: file.readline(MAX_ROW_CHARS + 1), "")
        reader = csv.reader(lines(texts), delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise _RowError(
                f'Line {line} of {path} has a stray quote ({error}). Quote the cell, with "" for each ".'
            ) from error


def _top_rows(path: Path, separator: str) -> list[Row]:
    rows = []
    # A wrong separator trips over quotes. The right one's faults are reported when the whole file is read.
    with suppress(_RowError):
        for row in islice(_rows(path, separator), HEADER_SEARCH_ROWS):
            rows.append(row)
    return rows


def match_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing, underscores or how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def _locate_header(path: Path, tops: dict[str, list[Row]], required: Required) -> tuple[str, int]:
    if any(cells[0].startswith("```") for top in tops.values() for _, cells in top[:1]):
        raise InputError(f"{path} starts with a Markdown code fence. Remove the lines with ```.")
    return _find_named_header(path, tops, required) if required else _find_header(path, tops)


def _spellings(required: Required) -> list[tuple[str, ...]]:
    return [(names,) if isinstance(names, str) else names for names in required]


def _find_named_header(path: Path, tops: dict[str, list[Row]], required: Required) -> tuple[str, int]:
    columns = _spellings(required)

    def missing(cells: list[str]) -> list[str]:
        keys = set(map(match_key, cells))
        return [names[0] for names in columns if keys.isdisjoint(map(match_key, names))]

    rows = [(separator, line, cells) for separator, top in tops.items() for line, cells in top]
    if not rows:
        raise InputError(f"{path} has no rows that can be read. Check that it is CSV or TSV.")
    separator, line, cells = min(rows, key=lambda row: (len(missing(row[2])), row[1], -len(row[2])))
    if absent := missing(cells):
        raise MissingColumnsError(
            f"{path} has no column named {' or '.join(absent)}. Line {line} has: {', '.join(cells)[:200]}. "
            f"Give it a header row with {', '.join(names[0] for names in columns)}."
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
            return separator, line
    return separator, top[0][0]


def _column_names(path: Path, header: list[str], required: Required) -> list[str]:
    spellings = {match_key(name): name for names in _spellings(required) for name in names}
    names = [
        spellings.get(match_key(name), name.strip() or f"column {n}") for n, name in enumerate(header, 1)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}. Rename one.")
    return names
