"""Search by an encoder's vectors."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reflectgym.cache import cached, fingerprint
from reflectgym.retrievers.base import Hit, Retriever, check_held, check_new
from reflectgym.retrievers.encoder import Encoder
from reflectgym.retrievers.index import VectorIndex, is_approximate

INDEX_VERSION = 1  # part of a saved index's key: raise it when the same encoder gives other vectors


class DenseRetriever(Retriever):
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
