"""Passages on disk, mapped into memory, so that a corpus of any size opens at once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from reflectgym.io.cache import fingerprint
from reflectgym.io.text_table import TextTable
from reflectgym.retrievers.bm25 import StoredBM25
from reflectgym.tools.corpus.reader import Pages, Passage, folded

LAYOUT_VERSION = 1  # part of a store's cache key
BATCH = 20_000  # passages
# Bytes, because JSON can hold half a surrogate pair and Arrow's strings can't.
_SCHEMA = pa.schema([("title", pa.binary()), ("text", pa.binary())])
_ERRORS = "surrogatepass"


class PassageStore(Sequence[Passage]):
    """The passages in a folder that `write` filled."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.fingerprint = (folder / "fingerprint").read_text()
        self._columns = _columns(folder)
        self._titles = TextTable(folder / "titles.npy")

    @staticmethod
    def write(folder: Path, passages: Iterable[Passage]) -> None:
        """Save the passages, and an index of their titles."""
        remaining = iter(passages)

        def keys(writer: Any) -> Iterator[str]:
            while batch := list(islice(remaining, BATCH)):
                columns = [[getattr(p, name).encode(errors=_ERRORS) for p in batch] for name in _SCHEMA.names]
                writer.write(pa.record_batch(columns, _SCHEMA))
                yield from (passage.key for passage in batch)

        with pa.ipc.new_file(folder / "passages.arrow", _SCHEMA) as writer:
            (folder / "fingerprint").write_text(fingerprint(keys(writer)))
        titles = (title for chunk in _columns(folder)[0].chunks for title in chunk.to_pylist())
        TextTable.write(folder / "titles.npy", (folded(title.decode(errors=_ERRORS)) for title in titles))

    def __len__(self) -> int:
        return len(self._titles)

    def __getitem__(self, row: Any) -> Any:
        return Passage(*(column[row].as_py().decode(errors=_ERRORS) for column in self._columns))

    def __iter__(self) -> Iterator[Passage]:
        for start in range(0, len(self), BATCH):
            for title, text in zip(
                *(one.slice(start, BATCH).to_pylist() for one in self._columns), strict=True
            ):
                yield Passage(title.decode(errors=_ERRORS), text.decode(errors=_ERRORS))

    def __reduce__(self) -> tuple[Any, ...]:
        return PassageStore, (self.folder,)

    def with_folded_title(self, title: str) -> list[Passage]:
        """The passages whose folded title is this."""
        return [self[row] for row in self._titles.rows_of(title)]

    def has_title(self, title: str) -> bool:
        """Whether a page has this title, in any case and spacing. No passage is read."""
        return bool(self._titles.rows_of(folded(title)))


def _columns(folder: Path) -> list[pa.ChunkedArray]:
    return pa.ipc.open_file(pa.memory_map(str(folder / "passages.arrow"))).read_all().columns


@dataclass(eq=False)
class StoredRows(Sequence[Passage]):
    """Some passages of a store, which are read only when they are asked for."""

    store: PassageStore
    rows: list[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.store[self.rows[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


class StoredCorpus(Pages):
    """A store, searched with BM25."""

    def __init__(self, store: PassageStore) -> None:
        self.ordered = self._store = store
        self._index = StoredBM25(store.fingerprint, lambda: (p.indexed_text for p in store), len(store))

    def with_folded_title(self, title: str) -> list[Passage]:
        return self._store.with_folded_title(title)

    def has_title(self, title: str) -> bool:
        return self._store.has_title(title)

    def ranked(self, query: str, k: int) -> list[Passage]:
        return [self._store[int(hit.id)] for hit in self._index.search(query, k)]

    def describe(self) -> dict[str, Any]:
        return {
            "corpus_fingerprint": self._store.fingerprint,
            "corpus_passages": len(self._store),
            "corpus_retriever": self._index.describe(),
        }
