"""Requests with several intents: search for each part too, and merge the results."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reflectgym.retrievers.base import DEPTH, Hit, Retriever, ranked
from reflectgym.retrievers.text import terms

PART_WEIGHT = 0.6
_BOUNDARY = re.compile(
    r"""
      (?<=[.?!]) (?<!\b[A-Z]\.) (?<!\b[DMS][rst]\.) (?<!\b(?:Mrs|e\.g|i\.e)\.) ["'”’)]* \s+ (?=[^\sa-z])
    | (?<=[?!;]) \s+ | (?<=[。？！；]) | \n
    | (?: ,\s+(?:and\s+)? | \s+and\s+ ) (?:then|also|finally|after\ that) \b,?
    """,
    re.VERBOSE,
)


def split_request(request: str) -> list[str]:
    """The sentences of a request, and its clauses that start with such words as "and then"."""
    return list(dict.fromkeys(part.strip() for part in _BOUNDARY.split(request) if terms(part)))


class SubquestionRetriever(Retriever):
    """A document's score mixes its score for the whole request with that for the part that it fits best."""

    def __init__(self, inner: Retriever) -> None:
        self.inner = inner

    def search(self, query: str, k: int) -> list[Hit]:
        return self.search_many([query], k)[0]

    def search_many(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        depth = max(k, DEPTH)
        parts = {query: found if len(found := split_request(query)) > 1 else [] for query in queries}
        texts = list(dict.fromkeys([*queries, *(part for found in parts.values() for part in found)]))
        hits = dict(zip(texts, self.inner.search_many(texts, depth), strict=True))
        return [
            ranked(_merge(hits[query], [hits[part] for part in parts[query]]), k)
            if parts[query]
            else hits[query][: max(k, 0)]
            for query in queries
        ]

    def add(self, documents: Mapping[str, str]) -> None:
        self.inner.add(documents)

    def remove(self, ids: Iterable[str]) -> None:
        self.inner.remove(ids)

    def describe(self) -> dict[str, Any]:
        return {**self.inner.describe(), "subquestions": True}


def _merge(whole: list[Hit], parts: list[list[Hit]]) -> dict[str, float]:
    overall = _margins(whole)
    best: dict[str, float] = {}
    for hits in parts:
        for name, margin in _margins(hits).items():
            best[name] = max(margin, best.get(name, 0.0))
    return {
        name: (1 - PART_WEIGHT) * overall.get(name, 0.0) + PART_WEIGHT * best.get(name, 0.0)
        for name in overall | best
    }


def _margins(hits: list[Hit]) -> dict[str, float]:
    """Scores above that of a document which the list leaves out. A part that fits no tool has small ones."""
    if not hits:
        return {}
    floor = hits[-1].score if len(hits) >= DEPTH else min(hits[-1].score, 0.0)
    return {name: score - floor for name, score in hits}
