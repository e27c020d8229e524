"""Wikipedia as the field shares it: `contents` with the title on its first line, in a file or on a server."""

import gzip
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from reflectgym.errors import InputError, ServiceError
from reflectgym.io.cache import cached, fingerprint
from reflectgym.progress import note
from reflectgym.tools.corpus.reader import NEAR_TITLE_POOL, Pages, Passage, folded
from reflectgym.tools.corpus.store import LAYOUT_VERSION, PassageStore

LAYOUT = 'JSON Lines such as {"id": "0", "contents": "Title\\nThe text."}'
MAX_LINE_BYTES = 1 << 24
PROBE = "history of the world"  # its hits stand for a server's corpus and retriever in the protocol
RETRIES = 2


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
    number = 0
    try:
        for line in _lines(path):
            number += 1
            if len(line) == MAX_LINE_BYTES:
                raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
            if line.strip():
                yield _passage(json.loads(line))
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"Can't read {path}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"has no {error}" if isinstance(error, KeyError) else f"can't be read ({error})"
        raise InputError(f"Line {number} of {path} {cause}. Expected {LAYOUT}.") from error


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


def _passage(document: dict[str, Any]) -> Passage:
    title, newline, text = (document["contents"] or "").partition("\n")
    if not newline:
        raise ValueError("its contents have no title line")
    title = title.strip()
    if len(title) > 1 and title[0] == title[-1] == '"':
        title = title[1:-1].replace('""', '"')
    return Passage(title, " ".join(text.split()))


class ServedCorpus(Pages):
    """A retrieval server like Search-R1's. Its ranking is kept as it comes."""

    ordered = ()

    def __init__(self, url: str, seconds: float) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(path=parts.path.rstrip("/") or "/retrieve").geturl()
        self.seconds = seconds
        try:
            self._probe = fingerprint(passage.key for passage in self.ranked(PROBE, 3))
        except ServiceError as error:
            raise InputError(f"{error} Check env.search_url=.") from error

    def with_folded_title(self, title: str) -> list[Passage]:
        return [passage for passage in self.ranked(title, NEAR_TITLE_POOL) if folded(passage.title) == title]

    def search(self, query: str, k: int) -> list[Passage]:
        return self.ranked(query, k)

    def ranked(self, query: str, k: int) -> list[Passage]:
        if not query.strip():
            return []
        retry = Retry(RETRIES, read=0, allowed_methods=None, status_forcelist=(429, 500, 502, 503, 504))
        request = {"queries": [query], "topk": k, "return_scores": True}
        try:
            with requests.Session() as session:
                session.mount(self.url, HTTPAdapter(max_retries=retry))
                # Within the call's deadline, so that a hung server is an error and no time-out to learn from.
                reply = session.post(self.url, json=request, timeout=self.seconds / (RETRIES + 2))
            reply.raise_for_status()
            (hits,) = reply.json()["result"]
            return [_passage(hit["document"]) for hit in hits[:k]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ServiceError(
                f"{self.url} did not answer as a Search-R1 server does ({error!r})."
            ) from error
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            raise ServiceError(f"The search server {self.url} did not answer ({cause}).") from error

    def describe(self) -> dict[str, Any]:
        return {
            "corpus": "served",
            "corpus_fingerprint": self._probe,
            "corpus_retriever": {"name": "server"},
        }
