"""What every retriever is: text in, ranked ids out."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reflectgym.errors import InputError, check_choice, check_range

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class RetrieverSettings:
    name: str = "bm25"  # bm25, dense, fused, or package.module:factory
    model: str = DEFAULT_ENCODER  # an encoder's name or folder, or the run folder of a trained retriever
    subquestions: bool = False  # also search for each part of a request, and merge the results
    dense_weight: float = 0.75  # the dense share of a fused score
    index: str = "auto"  # exact, approximate, or auto to choose by the size of the pool

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        if ":" not in self.name:
            check_choice("retriever.name", self.name, ("bm25", "dense", "fused", "package.module:factory"))
        check_choice("retriever.index", self.index, ("auto", "exact", "approximate"))
        check_range("retriever.dense_weight", self.dense_weight, 0, 1)


DEPTH = 100  # how far down a ranking is read when it is merged with others


class Hit(NamedTuple):
    id: str
    score: float


class Retriever(ABC):
    """A user's own needs only `search`."""

    @abstractmethod
    def search(self, query: str, k: int) -> list[Hit]:
        """At most `k` hits, best first, ties in the order of their ids. Threads may call this at once."""

    def search_many(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        return [self.search(query, k) for query in queries]

    def add(self, documents: Mapping[str, str]) -> None:
        raise InputError(f"{type(self).__name__} can't add documents. Give it an add method.")

    def remove(self, ids: Iterable[str]) -> None:
        raise InputError(f"{type(self).__name__} can't remove documents. Give it a remove method.")

    def describe(self) -> dict[str, Any]:
        """What a result records about this retriever."""
        return {"name": type(self).__name__}


def ranked(scores: Mapping[str, float], k: int) -> list[Hit]:
    best = sorted(scores.items(), key=lambda item: (-item[1], item[0]))[: max(k, 0)]
    return [Hit(*item) for item in best]


def top_rows(scores: np.ndarray, k: int) -> np.ndarray:
    """The positions of the `k` highest scores, best first. Of equal scores, the earlier wins."""
    rows = np.arange(len(scores))
    if 0 < k < len(scores):
        rows = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return rows[np.argsort(-scores[rows], kind="stable")][: max(k, 0)]


def check_new(documents: Mapping[str, str], held: Container[str] = ()) -> None:
    for name, text in documents.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise InputError(f"Document {name!r} needs a string for its id and a string for its text.")
        if name in held:
            raise InputError(f"The pool already holds {name!r}. To replace it, remove it first.")


def check_held(ids: Iterable[str], held: Container[str]) -> set[str]:
    if isinstance(ids, str):
        raise InputError(f"remove takes a list of ids. Write remove([{ids!r}]).")
    wanted = set(ids)
    if missing := sorted(name for name in wanted if name not in held):
        raise InputError(f"The pool holds no {missing[0]!r}, so nothing was removed. Check the id.")
    return wanted
