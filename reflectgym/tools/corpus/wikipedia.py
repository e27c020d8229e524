"""A corpus as the field shares Wikipedia: `contents` that start with the title, or `title` and `text`."""

import csv
import gzip
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.cache import cached, fingerprint
from reflectgym.io.files import each_record, open_text, suffix_of
from reflectgym.progress import note
from reflectgym.tools.corpus.reader import Passage
from reflectgym.tools.corpus.store import LAYOUT_VERSION, PassageStore

LAYOUT = 'JSON Lines such as {"id": "0", "contents": "Title\\nThe text."}, or rows with title and text'
MAX_LINE_BYTES = 1 << 24


def open_dump(path: Path) -> PassageStore:
    """The file is read again only when its size or its time changes."""
    if not path.is_file():
        raise InputError(f"env.corpus={path} is not pooled, own or a file. A file holds {LAYOUT}.")
    status = path.stat()

    def write(folder: Path) -> None:
        note(f"Reading {path}. This is done once.")
        PassageStore.write(folder, _passages(path))

    key = fingerprint([LAYOUT_VERSION, path.resolve(), status.st_size, status.st_mtime_ns])
    store = cached("passages", key, write, PassageStore)
    if not store:
        raise InputError(f"env.corpus={path} has no passages. Expected {LAYOUT}.")
    return store


def _passages(path: Path) -> Iterator[Passage]:
    number, rows = 0, _ROW_READERS.get(suffix_of(path))
    try:
        for row in (rows or _lines)(path):
            number += 1
            if not isinstance(row, bytes):
                yield read_passage(row)
            elif len(row) == MAX_LINE_BYTES:
                raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
            elif row.strip():
                yield read_passage(json.loads(row))
    except (OSError, EOFError, zlib.error, tarfile.TarError, csv.Error) as error:
        raise InputError(f"Can't read {path}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else f"can't be read ({error})"
        place = f"{'Row' if rows else 'Line'} {number}"
        raise InputError(f"{place} of {path} {cause}. Expected {LAYOUT}.") from error


def _tsv_rows(path: Path) -> Iterator[dict[str, Any]]:
    """DPR's Wikipedia is one such table, too large to read whole."""
    with open_text(path) as file:
        yield from csv.DictReader(file, delimiter="\t", strict=True)


_ROW_READERS: dict[str, Callable[[Path], Iterator[dict[str, Any]]]] = {
    ".json": each_record,
    ".parquet": each_record,
    ".tsv": _tsv_rows,
}


def _lines(path: Path) -> Iterator[bytes]:
    # Search-R1's wiki-18.jsonl.gz is a tar archive, in spite of its name.
    if tarfile.is_tarfile(path):
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                yield from _read_lines(archive.extractfile(member)) if member.isfile() else ()
    else:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield from _read_lines(file)


def _read_lines(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.readline(MAX_LINE_BYTES), b"")


def read_passage(document: Mapping[str, Any]) -> Passage:
    """A passage of a file or a server. One with no title goes by its id."""
    has_contents = "contents" in document or "text" not in document
    text = (document["contents"] or "") if has_contents else document["text"]
    if has_contents and "\n" in text:
        title, _, text = text.partition("\n")
        title = title.strip()
        if len(title) > 1 and title[0] == title[-1] == '"':
            title = title[1:-1].replace('""', '"')
    elif not (title := document.get("title")):
        if (number := document.get("id", document.get("_id"))) is None or not text.strip():
            raise ValueError("it has no title line, and neither a title nor an id and a text")
        title = f"passage {number}"  # a bare number would come first in a search for a year
    return Passage(str(title), " ".join(text.split()))
