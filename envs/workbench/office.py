"""WorkBench's tables as one episode sees them, and what has been changed in them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from reflectgym.errors import ToolError
from reflectgym.tools.tool import ToolResult

Row = Mapping[str, str]

NOW = "2023-11-30 00:00:00"
ID_COLUMNS = {"emails": "email_id", "events": "event_id", "tasks": "task_id", "customers": "customer_id"}
CASE_SENSITIVE = ("status", "list_name", "board")


@dataclass(frozen=True)
class Records:
    """What every episode starts from. It is never changed."""

    tables: Mapping[str, Mapping[str, Row]]  # each table's rows, by id
    visits: Sequence[Row]
    addresses: Sequence[str]


class Office:
    """One episode's tables. Rows are replaced and never edited, so a shallow copy of each is enough.

    Each write returns its effect as evidence, by which two calls that do the same are recognised.
    """

    def __init__(self, records: Records) -> None:
        self.records = records
        self.tables = {name: dict(rows) for name, rows in records.tables.items()}
        self.plots: list[str] = []
        self._touched: set[tuple[str, str]] = set()

    def row(self, table: str, row_id: str) -> Row:
        """The row with this id."""
        if row_id not in self.tables[table]:
            raise ToolError(f"There is no {ID_COLUMNS[table]} {row_id}. Search for it, and keep its zeros.")
        return self.tables[table][row_id]

    def field(self, table: str, row_id: str, field: str) -> str:
        """One cell of a row."""
        row = self.row(table, row_id)
        if field not in row:
            raise ToolError(f"There is no field {field}. The fields are: {', '.join(row)}.")
        return row[field]

    def add(self, table: str, row: Row) -> ToolResult:
        """Add a row under a new id."""
        # The id of a deleted row is not used again, or a new row could be taken for the old one.
        row_id = f"{max(map(int, ['0', *self.tables[table], *self.records.tables[table]])) + 1:08d}"
        self.tables[table][row_id] = {ID_COLUMNS[table]: row_id, **row}
        self._touched.add((table, row_id))
        return ToolResult(f"Done. Its {ID_COLUMNS[table]} is {row_id}.", (_key(table, "new", row),))

    def update(self, table: str, row_id: str, field: str, value: str) -> ToolResult:
        """Change one cell of a row."""
        row = self.row(table, row_id)
        effect = _key(table, row_id, {field: filled(value)})
        self.tables[table][row_id] = {**row, field: value}
        self._touched.add((table, row_id))
        return ToolResult("Updated.", () if effect == _key(table, row_id, {field: row[field]}) else (effect,))

    def delete(self, table: str, row_id: str) -> ToolResult:
        """Delete a row."""
        self.row(table, row_id)
        del self.tables[table][row_id]
        self._touched.add((table, row_id))
        return ToolResult("Deleted.", (_key(table, row_id, {}),))

    def plot(self, path: str) -> ToolResult:
        """Record that a chart was asked for."""
        self.plots.append(path)
        return ToolResult(f"Recorded as {path}", (path,))

    def changes(self) -> Counter[str]:
        """How the tables differ from the start. New rows' ids are left out: they only record an order."""
        changes = Counter(self.plots)
        for table, row_id in self._touched:
            before, after = self.records.tables[table].get(row_id), self.tables[table].get(row_id, {})
            if before is None and after:
                changes[_key(table, "new", after)] += 1
            elif before is not None and _key(table, row_id, before) != _key(table, row_id, after):
                changes[_key(table, row_id, after)] += 1
        return changes


def _key(table: str, row_id: str, row: Row) -> str:
    cells = {name: cell if name in CASE_SENSITIVE else cell.lower() for name, cell in row.items()}
    cells.pop(ID_COLUMNS[table], None)
    return json.dumps([table, row_id, cells], sort_keys=True)


def page_of(rows: Sequence[Row], page: int, page_size: int) -> str:
    """One page of rows, as text for the policy."""
    if page < 1 or page_size < 1:
        raise ToolError("page and page_size start at 1.")
    first = int((page - 1) * page_size)
    if not (shown := rows[first : first + int(page_size)]):
        return f"That page is past the last of the {len(rows)} rows." if rows else "No results."
    lines = [" | ".join(row.get(name, "") for name in shown[0]) for row in shown]
    return "\n".join([f"Rows {first + 1}-{first + len(shown)} of {len(rows)}", " | ".join(shown[0]), *lines])


def containing(rows: Iterable[Row], **parts: str) -> list[Row]:
    """The rows whose named cells contain these texts, whatever their case."""
    return [row for row in rows if all(part.lower() in row[name].lower() for name, part in parts.items())]


def has_words(query: str, *cells: str) -> bool:
    """Whether each word of the query is in one of the cells."""
    text = " ".join(cells).lower()
    return all(word in text for word in query.lower().split())


def between(rows: Iterable[Row], column: str, first: str, last: str) -> list[Row]:
    """The rows dated from `first` to `last`, inclusive. An empty bound is no bound."""
    if not (first or last):
        return list(rows)
    first, last = first and str(moment(first).date()), last and str(moment(last).date())
    return [row for row in rows if row[column] and first <= row[column][:10] <= (last or "9")]


def moment(text: str) -> datetime:
    """Parse a date, with or without a time."""
    try:
        return datetime.fromisoformat(text).replace(tzinfo=None)
    except ValueError:
        raise ToolError(f"{text[:40]} is not a date. Write YYYY-MM-DD, or YYYY-MM-DD HH:MM:SS.") from None


def written_as(text: str, form: str) -> str:
    """Check a date's spelling. Tables are compared as text, so another one would fail the task later."""
    if text != (expected := moment(text).strftime(form)):
        raise ToolError(f"Write {text} as {expected}.")
    return text


def day(text: str) -> str:
    """Check that the text is a date written as YYYY-MM-DD."""
    return written_as(text, "%Y-%m-%d")


def address(text: str) -> str:
    """Check an email address, and put it in lower case."""
    if "@" not in text:
        raise ToolError(f"{text[:40]} is not an email address. Look the person up in the company directory.")
    return text.lower()


def filled(text: str) -> str:
    """Check that the text is not empty."""
    if not text:
        raise ToolError("A value is empty.")
    return text


def one_of(value: str, choices: Sequence[str]) -> str:
    """Check that the value is one of the choices."""
    if value not in choices:
        raise ToolError(f"{value[:40]} is not one of: {', '.join(choices)}.")
    return value
