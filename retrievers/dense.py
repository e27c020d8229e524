"""Search by an encoder's vectors."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from reflectgym.io.cache import cached, fingerprint
from reflectgym.retrievers.base import Hit, Retriever, check_held, check_new, ranked, top_rows
from reflectgym.retrievers.encoder import Encoder

LARGE_POOL = 10_000  # from here on, an exact search takes more than a millisecond or two
FEWEST_TO_QUANTISE = 1000
DIMENSIONS_A_CODE = 4
SHORTLIST = 400  # how many hits beyond k an approximate search scores again exactly


@dataclass(frozen=True)
class VectorIndex:
    """Immutable, so a search never sees half of a change.

    The approximate kind scans 4-bit product codes. Unlike a graph or inverted lists, a scan keeps its recall
    for queries that lie far from every document, and it can drop a document.
    """

    ids: list[str]
    vectors: np.ndarray
    index: faiss.Index

    @classmethod
    def build(cls, ids: Sequence[str], vectors: np.ndarray, kind: str) -> "VectorIndex":
        """Index these vectors. `kind` is the setting `retriever.index`."""
        width = vectors.shape[1]
        if is_approximate(len(ids), kind):
            # A Hadamard rotation evens out the codes with no matrix to read. It pads to a power of two.
            codes = max(1, (1 << (width - 1).bit_length()) // DIMENSIONS_A_CODE)
            recipe = f"HR,PQ{codes}x4fs"
            index = faiss.index_factory(width, recipe, faiss.METRIC_INNER_PRODUCT)
            index.train(vectors[:: max(1, len(vectors) // 4096)])
        else:
            index = faiss.IndexFlatIP(width)
        index.add(vectors)
        return cls(list(ids), vectors, index)

    @property
    def exact(self) -> bool:
        """Whether a search scores every vector exactly."""
        return isinstance(self.index, faiss.IndexFlat)

    def search(self, query: np.ndarray, k: int) -> list[Hit]:
        """The `k` vectors with the largest inner products with the query."""
        if k < 1 or not self.ids:
            return []
        depth = k + 1
        while True:
            rows = self._nearest(query, depth)
            # Not a matrix product, whose rounding depends on a row's position and would break ties.
            scores = np.einsum("ij,j->i", self.vectors[rows], query).astype(float).round(6)
            hits = ranked(
                {self.ids[row]: score for row, score in zip(rows.tolist(), scores.tolist(), strict=True)}, k
            )
            if depth >= len(self.ids) or scores.min() < hits[-1].score:
                return hits
            depth *= 4  # the tie for the last place may reach further

    def _nearest(self, query: np.ndarray, count: int) -> np.ndarray:
        wanted = min(count + (0 if self.exact else SHORTLIST), len(self.ids))
        rows = self.index.search(query[None], wanted)[1][0]
        rows = rows[rows >= 0]
        if self.exact:
            return rows
        # In place, since copying the shortlist's vectors out would take as long as the scan.
        scores = np.empty(len(rows), np.float32)
        arrays = [scores, *(np.ascontiguousarray(x, np.float32) for x in (query, self.vectors)), rows]
        score_rows = faiss.fvec_inner_products_by_idx  # type: ignore[attr-defined]
        score_rows(*map(faiss.swig_ptr, arrays), len(query), 1, len(rows))
        return rows[top_rows(scores, count)]

    def adding(self, ids: Sequence[str], vectors: np.ndarray) -> "VectorIndex":
        """A new index that also holds these vectors."""
        index = self._copy()
        index.add(vectors)
        return VectorIndex([*self.ids, *ids], np.concatenate([self.vectors, vectors]), index)

    def without(self, ids: Collection[str]) -> "VectorIndex":
        """A new index that lacks these ids."""
        gone = np.array([name in ids for name in self.ids], dtype=bool)
        index = self._copy()
        index.remove_ids(faiss.IDSelectorBatch(np.flatnonzero(gone)))
        return VectorIndex([name for name in self.ids if name not in ids], self.vectors[~gone], index)

    def _copy(self) -> faiss.Index:
        return faiss.deserialize_index(faiss.serialize_index(self.index))

    def save(self, folder: Path) -> None:
        """Write the vectors, and the codes of an approximate index."""
        np.save(folder / "vectors.npy", self.vectors)
        if not self.exact:
            np.save(folder / "faiss.npy", faiss.serialize_index(self.index))

    @classmethod
    def load(cls, folder: Path, ids: Sequence[str], kind: str) -> "VectorIndex":
        """Read what `save` wrote."""
        vectors = np.load(folder / "vectors.npy")
        if len(vectors) != len(ids):
            raise ValueError(f"it has {len(vectors)} vectors for {len(ids)} documents")
        if not is_approximate(len(ids), kind):
            return cls.build(ids, vectors, kind)
        return cls(list(ids), vectors, faiss.deserialize_index(np.load(folder / "faiss.npy")))


def is_approximate(size: int, kind: str) -> bool:
    """Whether a pool of this size gets an approximate index under this setting."""
    return kind != "exact" and size >= (LARGE_POOL if kind == "auto" else FEWEST_TO_QUANTISE)


INDEX_VERSION = 1  # part of a saved index's key: raise it when the same encoder gives other vectors


class DenseRetriever(Retriever):
    """Ranks documents by the inner product of their vectors with the query's."""

    def __init__(
        self, encoder: Encoder, documents: Mapping[str, str], kind: str = "auto", save: bool = True
    ) -> None:
        check_new(documents)
        self.encoder = encoder
        self._kind = kind
        self._changing = threading.Lock()
        ids = sorted(documents)
        texts = [documents[name] for name in ids]

        def build() -> VectorIndex:
            return VectorIndex.build(ids, self._encode(texts), kind)

        if save:
            key = fingerprint([INDEX_VERSION, encoder.fingerprint, is_approximate(len(ids), kind), *texts])
            self.index = cached(
                "dense", key, lambda to: build().save(to), lambda folder: VectorIndex.load(folder, ids, kind)
            )
        else:
            self.index = build()

    def _encode(self, texts: list[str]) -> np.ndarray:
        # An empty pool still needs the vectors' width.
        return self.encoder.encode(texts or [""], "document")[: len(texts)]

    def search(self, query: str, k: int) -> list[Hit]:
        return self.search_many([query], k)[0]

    def search_many(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        if not queries:
            return []
        pairs = zip(queries, self.encoder.encode(queries, "query"), strict=True)
        return [self.index.search(vector, k) if query.strip() else [] for query, vector in pairs]

    def add(self, documents: Mapping[str, str]) -> None:
        with self._changing:
            check_new(documents, set(self.index.ids))
            index = self.index.adding(list(documents), self._encode(list(documents.values())))
            if index.exact and is_approximate(len(index.ids), self._kind):
                index = VectorIndex.build(index.ids, index.vectors, self._kind)
            self.index = index

    def remove(self, ids: Iterable[str]) -> None:
        with self._changing:
            self.index = self.index.without(check_held(ids, set(self.index.ids)))

    def describe(self) -> dict[str, Any]:
        return {
            "name": "dense",
            "model": self.encoder.name,
            "encoder_fingerprint": self.encoder.fingerprint,
            "index": "exact" if self.index.exact else "approximate",
        }
