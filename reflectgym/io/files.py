"""Reading the files that users bring, and writing ours whole or not at all."""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from reflectgym.errors import InputError
from reflectgym.progress import note

MAX_ROW_CHARS = 50_000_000  # a row may hold a picture
MAX_FILE_CHARS = 200_000_000  # of a file that is not read row by row, unpacked
MAX_DOCUMENT_CHARS = 5_000_000  # of one tool
MAX_DEPTH = 100


def too_large(what: str, most_chars: int) -> InputError:
    """The error for input past a limit on its size."""
    return InputError(f"{what} is over {most_chars:,} characters, which is the limit. Shorten it.")


def check_size(value: Any, most_chars: int, what: str) -> None:
    """A JSON-like value is as large as its text and bytes, and one more for each other item."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes):
                size += len(item)
                continue
            size += 1
            if isinstance(item, list | tuple | dict):
                below += item
            if isinstance(item, dict):
                below += item.values()
        if size > most_chars:
            raise too_large(what, most_chars)
        if not (level := below):
            return
    raise InputError(f"{what} nests more than {MAX_DEPTH} deep, which is the limit. Flatten it.")


CHUNK_CHARS = 1 << 20
_LONGEST_TOKEN = 16  # but for strings and numbers; within this of the buffer's end, a token may be cut
_NOT_SPACE = re.compile(r"[^ \t\n\r]")


class JsonStream:
    """The values of a text file, none of which may take more than `most_chars` of it."""

    def __init__(self, file: TextIO, name: str, most_chars: int, parse_float: Callable[[str], Any]) -> None:
        self._file, self._name, self._most_chars = file, name, most_chars
        self._decoder = json.JSONDecoder(parse_float=parse_float)
        self._buffer, self._position, self._lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def items(self) -> Iterator[Any]:
        """The items of the array that starts here."""
        self._take("[")
        if self.peek() != "]":
            yield self.value()
            while self.peek() != "]":
                self._take(",")
                yield self.value()
        self._take("]")

    def value(self) -> Any:
        """The whole value that starts here."""
        self.peek()
        while True:
            near_end = len(self._buffer) - _LONGEST_TOKEN
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos > near_end or error.msg.startswith("Unterminated string")
                if cut and self._read_more():
                    continue
                raise self._invalid(error.msg, error.pos) from error
            except ValueError as error:  # such as an integer of thousands of digits
                raise self._invalid(str(error), self._position) from error
            except RecursionError:
                raise InputError(f"{self._name} nests too deeply to be read as JSON.") from None
            if end <= near_end or isinstance(value, dict | list) or not self._read_more():
                self._position = end
                return value

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark!r}", self._position)
        self._position += 1

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held > self._most_chars:
            raise too_large(f"The row at line {self._line(self._position)} of {self._name}", self._most_chars)
        # Doubling keeps the time linear, though a long value is decoded again after each read.
        if more := self._file.read(min(max(CHUNK_CHARS, held), self._most_chars + 1 - held)):
            self._lines_before = self._line(self._position) - 1
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, position) + 1

    def _invalid(self, cause: str, position: int) -> InputError:
        if self._buffer.startswith("```", position):
            cause = "Remove the Markdown code fence"
        elif self._buffer.startswith(("//", "/*", "#"), position):
            cause = "Remove the comment"
        elif self._buffer.startswith(("]", "}"), position):
            cause += ". Look for a comma after the last item"
        return InputError(f"{self._name} is not valid JSON at line {self._line(position)}: {cause}.")


RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
WRAPPERS = ("data", "rows", "records", "items", "examples", "questions", "tasks", "documents", "triples")


def suffix_of(path: Path) -> str:
    """The suffix that gives a file's format: `.json` for `Dev.JSON.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hidden(name: str) -> bool:
    """Whether a program keeps this file or folder for itself, as Jupyter, macOS and Office do."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {error}") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A file's text, gzipped or not, with its own line ends: UTF-8, or UTF-16 by its byte order mark."""
    with _open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            raise InputError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from error


def _whole(file: Any, path: Path) -> list[Any]:
    """In pieces, because one `read` with a limit would set aside memory for all of it."""
    pieces, size = [file.read(0)], 0
    while piece := file.read(1 << 20):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_FILE_CHARS:
            raise too_large(str(path), MAX_FILE_CHARS)
    return pieces


def read_bytes(path: Path) -> bytes:
    """A whole file, unpacked if it is gzipped."""
    with _open_bytes(path) as file:
        return b"".join(_whole(file, path))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error}") from error


def read_text(path: Path) -> str:
    """The whole text of a file, as `open_text` reads it."""
    with open_text(path) as file:
        return "".join(_whole(file, path))


def read_json_values(path: Path, parse_float: Callable[[str], Any] = float) -> list[Any]:
    """Every top-level value of a file: one for JSON, many for JSON Lines, whatever the file is called."""
    with open_text(path) as file:
        stream, values = JsonStream(file, str(path), MAX_FILE_CHARS, parse_float), []
        while mark := stream.peek():
            values.append(list(stream.items()) if mark == "[" else stream.value())
        return values


def read_records(
    path: Path, parse_float: Callable[[str], Any] = float, fields: Collection[str] = ("question", "text")
) -> list[dict[str, Any]]:
    """The rows of a JSON array, a JSON Lines file or a Parquet file, gzipped or not.

    The array may stand in an object, as in `{"data": [...]}`. An object with one of `fields` is a row itself.
    """
    if not (rows := list(each_record(path, parse_float, fields))):
        raise InputError(f"{path} has no rows.")
    return rows


def each_record(
    path: Path, parse_float: Callable[[str], Any] = float, fields: Collection[str] = ("question", "text")
) -> Iterator[dict[str, Any]]:
    """The rows that `read_records` gives, read only as far as they are asked for."""
    rows = _parquet_rows(path) if suffix_of(path) == ".parquet" else _json_rows(path, parse_float)
    first = list(islice(rows, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        first = _unwrapped(path, first[0], fields)
    for number, row in enumerate(chain(first, rows), 1):
        if not isinstance(row, dict):
            raise InputError(f"Row {number} of {path} is not an object with named fields.")
        check_size(row, MAX_ROW_CHARS, f"Row {number} of {path}")
        yield row


def _json_rows(path: Path, parse_float: Callable[[str], Any]) -> Iterator[Any]:
    with open_text(path) as file:
        stream = JsonStream(file, str(path), MAX_ROW_CHARS, parse_float)
        while mark := stream.peek():
            yield from stream.items() if mark == "[" else [stream.value()]


def _unwrapped(path: Path, only: dict[str, Any], fields: Collection[str]) -> list[Any]:
    tables = [name for name, value in only.items() if isinstance(value, list) and dict in map(type, value)]
    if len(tables) != 1 or tables[0].lower() not in WRAPPERS or any(name.lower() in fields for name in only):
        return [only]
    if others := [name for name in only if name != tables[0]]:
        note(f"The rows of {path} are those under {tables[0]}. Its other fields are not read: {others}.")
    return only[tables[0]]


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with _open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > max(1, group.num_rows) * MAX_ROW_CHARS:
                    raise too_large(f"A row of {path}", MAX_ROW_CHARS)
            for batch in table.iter_batches(batch_size=1024, use_threads=False):
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is not a Parquet file: {error}") from error


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    """The rows as JSON Lines."""
    return "".join(json.dumps(row) + "\n" for row in rows)


def append_json_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to the end of a JSON Lines file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json_lines(rows))


def recover_json_lines(path: Path) -> list[Any]:
    """The rows of a file that is appended to. A last line that was cut short is taken out of it."""
    if not path.exists():
        return []
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return read_json_values(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the file's place in one step."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file, so that a reader finds all of it or none."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
