"""Dense and BM25 scores in one ranking."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reflectgym.retrievers.base import DEPTH, Hit, Retriever, ranked


class FusedRetriever(Retriever):
    """A weighted sum of the dense score and of BM25's score as a share of its best.

    Scores are summed, not ranks, so that BM25 can't overturn a trained encoder where that is sure.
    """

    def __init__(self, dense: Retriever, lexical: Retriever, dense_weight: float) -> None:
        self.dense, self.lexical, self.dense_weight = dense, lexical, dense_weight

    def search(self, query: str, k: int) -> list[Hit]:
        return self.search_many([query], k)[0]

    def search_many(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        depth = max(k, DEPTH)
        pairs = zip(
            self.dense.search_many(queries, depth), self.lexical.search_many(queries, depth), strict=True
        )
        return [ranked(self._fuse(dense, lexical, depth), k) for dense, lexical in pairs]

    def _fuse(self, dense: list[Hit], lexical: list[Hit], depth: int) -> dict[str, float]:
        similarity = dict(dense)
        share = {name: score / lexical[0].score for name, score in lexical}
        # What a full list leaves out scores no more than its last hit.
        least_similarity = min(similarity.values(), default=0.0)
        least_share = min(share.values()) if len(share) == depth else 0.0
        return {
            name: self.dense_weight * similarity.get(name, least_similarity)
            + (1 - self.dense_weight) * share.get(name, least_share)
            for name in similarity | share
        }

    def add(self, documents: Mapping[str, str]) -> None:
        self.dense.add(documents)
        self.lexical.add(documents)

    def remove(self, ids: Iterable[str]) -> None:
        ids = ids if isinstance(ids, str) else list(ids)
        self.dense.remove(ids)
        self.lexical.remove(ids)

    def describe(self) -> dict[str, Any]:
        parts = {**self.lexical.describe(), **self.dense.describe()}
        return {**parts, "name": "fused", "dense_weight": self.dense_weight}
