"""Read-only SQL on the user's SQLite file."""

import json
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError, ServiceError, ToolError
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_ROWS = 50
MAX_CELL_CHARS = 1_000
MAX_VALUE_BYTES = 1_000_000
MAX_QUERY_BYTES = 20_000
MAX_JOINED_COLUMNS = 100  # in a result, beyond the widest table's

_READING_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "foreign_key_list",
    "index_list",
    "data_version",
}
_DATABASE_FAULTS = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_NOTADB")


def sql_tool(database: str | Path, *, seconds: float = 5.0) -> Tool:
    """A tool that runs read-only queries on an SQLite file, each for at most `seconds`."""
    path = Path(database).expanduser().resolve()
    tables = _read_columns(path)
    max_columns = max(map(len, tables.values())) + MAX_JOINED_COLUMNS

    def sql(query: str) -> str:
        """Run a read-only SQLite query.

        Args:
            query: One SELECT statement.
        """
        # This thread's processor time, so that a busy machine doesn't change which queries finish.
        deadline = time.thread_time() + seconds
        try:
            with closing(_connect(path)) as connection:
                connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, max_columns)
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
                connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_QUERY_BYTES)
                for name in ("printf", "format"):
                    connection.create_function(name, -1, _bounded_printf, deterministic=True)
                connection.set_authorizer(_authorise)
                connection.set_progress_handler(lambda: time.thread_time() > deadline, 1_000)
                return _as_text(connection.execute(query))
        except (sqlite3.Error, ValueError, MemoryError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if code.startswith(_DATABASE_FAULTS):
                raise ServiceError(f"The database {path} can't be read: {error}.") from error
            if code == "SQLITE_INTERRUPT":
                raise ToolError(f"The query ran for over {seconds:g} seconds. Narrow it.") from None
            if code in ("SQLITE_AUTH", "SQLITE_READONLY"):
                raise ToolError("The database is read-only. Use SELECT.") from None
            raise ToolError(f"SQLite: {error}") from None

    tool = tool_from_function(sql)
    listing = "; ".join(f"{table}({', '.join(columns)})" for table, columns in tables.items())
    return replace(tool, spec=replace(tool.spec, description=f"{tool.spec.description} Tables: {listing}"))


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)
    connection.execute("PRAGMA query_only = ON")  # mode=ro still allows temporary tables
    return connection


def _read_columns(path: Path) -> dict[str, list[str]]:
    tables: dict[str, list[str]] = {}
    try:
        with closing(_connect(path)) as connection:
            for table, column, kind in connection.execute(
                "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c "
                "WHERE t.type IN ('table', 'view') AND t.name NOT GLOB 'sqlite_*' ORDER BY t.name, c.cid"
            ):
                tables.setdefault(table, []).append(f"{column} {kind}".strip())
    except sqlite3.Error as error:
        raise InputError(f"Can't open {path}: {error}. Name an existing SQLite file.") from error
    if not tables:
        raise InputError(f"{path} has no tables. Name the SQLite file that holds the data.")
    return tables


def _authorise(action: int, name: str | None, *_: str | None) -> int:
    """The connection refuses writes itself. This closes the ways to other files and to its settings."""
    changes_settings = action == sqlite3.SQLITE_PRAGMA and str(name).lower() not in _READING_PRAGMAS
    return sqlite3.SQLITE_DENY if changes_settings or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def _bounded_printf(*arguments: Any) -> Any:
    """SQLite repeats a character as often as `%.Nc` asks, past its length limit and deaf to the deadline."""
    if re.search(r"%[^a-zA-Z%]*\.(\*|\d{5,})l*c", str(arguments[0])):
        raise OverflowError  # which SQLite reports as a string that is too big
    with closing(sqlite3.connect(":memory:")) as plain:
        plain.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        return plain.execute(f"SELECT printf({', '.join('?' * len(arguments))})", arguments).fetchone()[0]


def _as_text(cursor: sqlite3.Cursor) -> str:
    if cursor.description is None:
        raise ToolError("Write one SELECT statement.")
    rows = [[_cell(value) for value in row] for row in islice(cursor, MAX_ROWS + 1)]
    header = [column[0] for column in cursor.description]
    lines = [json.dumps(row, ensure_ascii=False) for row in [header, *rows[:MAX_ROWS]]]
    if len(rows) > MAX_ROWS:
        lines.append(f"(Only the first {MAX_ROWS} rows. Use OFFSET for more.)")
    return "\n".join(lines) if rows else "No rows."


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    if isinstance(value, str) and len(value) > MAX_CELL_CHARS:
        return f"{value[:MAX_CELL_CHARS]}... ({len(value):,} characters)"
    return value
