"""Reading the files that users bring, and writing ours whole or not at all."""

import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.limits import MAX_ROW_CHARS, check_size

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")


def suffix_of(path: Path) -> str:
    """The suffix that gives a file's format: `.json` for `Dev.JSON.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {error}") from error


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error}") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_json_values(path: Path, parse_float: Callable[[str], Any] = float) -> list[Any]:
    """Every top-level value of a file: one for JSON, many for JSON Lines, whatever the file is called."""
    text = read_text(path)
    decoder, values, position = json.JSONDecoder(parse_float=parse_float), [], 0
    try:
        while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON at line {error.lineno}: {error.msg}.") from error
    except ValueError as error:  # such as an integer of thousands of digits
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be read as JSON.") from None
    return values


def read_records(path: Path, parse_float: Callable[[str], Any] = float) -> list[dict[str, Any]]:
    """The rows of a JSON array, a JSON Lines file or a Parquet file, gzipped or not."""
    if suffix_of(path) == ".parquet":
        rows = _read_parquet(path)
    else:
        rows = read_json_values(path, parse_float)
        if len(rows) == 1 and isinstance(rows[0], list):
            rows = rows[0]
    if not rows:
        raise InputError(f"{path} has no rows.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"Row {number} of {path} is not an object with named fields.")
        check_size(row, MAX_ROW_CHARS, f"Row {number} of {path}")
    return rows


def _read_parquet(path: Path) -> list[Any]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(io.BytesIO(read_bytes(path))).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from error


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def append_json_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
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
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
