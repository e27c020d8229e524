"""The cells of an Excel workbook, as text."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.files import read_bytes
from reflectgym.limits import MAX_FILE_CHARS, too_large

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
            sheets = {one.title: list(_rows(path, one, formulas[one.title])) for one in values.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise InputError(f"{path} is not an Excel workbook ({error}). Save it as .xlsx or CSV.") from error
    return {title: _equally_wide(rows) for title, rows in sheets.items() if rows}


def _rows(path: Path, values: Any, formulas: Any) -> Iterator[Row]:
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
