"""The user's table, told row by row as text."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, ToolError
from reflectgym.io.files import RECORD_SUFFIXES, read_records, suffix_of
from reflectgym.io.tables import match_key, read_table
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_ROWS = 20


def table_tool(table: str | Path) -> Tool:
    """A tool that shows the rows of a table as text."""
    rows = _read_rows(Path(table).expanduser())
    if not rows:
        raise InputError(f"{table} has no rows under its header.")
    searchable = ["\n".join(map(match_key, row.values())) for row in rows]

    def table_to_text(contains: str = "", start: int = 1) -> str:
        """Read rows of a table as text.

        Args:
            contains: Only rows with this text in a cell.
            start: The number of the first row to look at.
        """
        if not 1 <= start <= len(rows):
            raise ToolError(f"start must be from 1 to {len(rows)}.")
        wanted = match_key(contains)
        found = [number for number in range(start, len(rows) + 1) if wanted in searchable[number - 1]]
        lines = [_sentence(number, rows[number - 1]) for number in found[:MAX_ROWS]]
        if len(found) > MAX_ROWS:
            lines.append(f"({len(found) - MAX_ROWS:,} more. Use start={found[MAX_ROWS]} for them.)")
        return "\n".join(lines) or "No rows match."

    tool = tool_from_function(table_to_text)
    description = f"{tool.spec.description} It has {len(rows):,} rows. Columns: {', '.join(rows[0])}."
    return replace(tool, spec=replace(tool.spec, description=description))


def _read_rows(path: Path) -> list[dict[str, str]]:
    if suffix_of(path) not in RECORD_SUFFIXES:
        return read_table(path)
    records = read_records(path, parse_float=str)
    columns = dict.fromkeys(name for record in records for name in record)
    return [{name: _cell(record.get(name)) for name in columns} for record in records]


def _cell(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _sentence(number: int, row: dict[str, str]) -> str:
    clauses = (f"{column} is {' '.join(cell.split())}" for column, cell in row.items() if cell.strip())
    return f"Row {number}: {'; '.join(clauses)}."
