"""What every retriever is: text in, ranked ids out."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from reflectgym.errors import InputError, check_choice
from reflectgym.settings import Section, Share

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class RetrieverSettings(Section):
    """How tools and passages are searched."""

    section: ClassVar[str] = "retriever"

    name: str = "bm25"
    """`bm25`, `dense`, `fused`, or your own `package.module:factory`."""
    model: str = DEFAULT_ENCODER
    """An encoder's name or folder, or the run folder of a trained retriever."""
    subquestions: bool = False
    """Also search for each part of a request, and merge the results."""
    dense_weight: Share = 0.75
    """The dense retriever's share of a fused score."""
    index: Literal["auto", "exact", "approximate"] = "auto"
    """The kind of dense index. `auto` chooses by the size of the pool."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.name:
            check_choice("retriever.name", self.name, ("bm25", "dense", "fused", "package.module:factory"))


DEPTH = 100  # how far down a ranking is read when it is merged with others


class Hit(NamedTuple):
    """One result of a search."""

    id: str
    """The document's id."""
    score: float
    """How well it fits the query. Higher is better."""


class Retriever(ABC):
    """The base of all retrievers. A subclass needs only `search`."""

    @abstractmethod
    def search(self, query: str, k: int) -> list[Hit]:
        """Find the documents that best fit a query. Several threads may call this at once.

        Args:
            query: The text to search for.
            k: The most hits to return.

        Returns:
            The hits, best first, with ties in the order of their ids.
        """

    def search_many(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """Search for several queries. Override this if a batch is quicker.

        Args:
            queries: The texts to search for.
            k: The most hits for each.

        Returns:
            The hits of each query, in the order of the queries.
        """
        return [self.search(query, k) for query in queries]

    def add(self, documents: Mapping[str, str]) -> None:
        """Add documents to the pool.

        Args:
            documents: The text of each new document, by its id.

        Raises:
            InputError: An id is in the pool already, or this retriever's pool can't change.
        """
        raise InputError(f"{type(self).__name__} can't add documents. Give it an add method.")

    def remove(self, ids: Iterable[str]) -> None:
        """Take documents out of the pool.

        Args:
            ids: The ids of those documents.

        Raises:
            InputError: An id is not in the pool, or this retriever's pool can't change.
        """
        raise InputError(f"{type(self).__name__} can't remove documents. Give it a remove method.")

    def describe(self) -> dict[str, Any]:
        """What a result records about this retriever."""
        return {"name": type(self).__name__}


def ranked(scores: Mapping[str, float], k: int) -> list[Hit]:
    """The `k` best scores as hits, with ties in the order of their ids."""
    best = sorted(scores.items(), key=lambda item: (-item[1], item[0]))[: max(k, 0)]
    return [Hit(*item) for item in best]


def top_rows(scores: np.ndarray, k: int) -> np.ndarray:
    """The positions of the `k` highest scores, best first. Of equal scores, the earlier wins."""
    rows = np.arange(len(scores))
    if 0 < k < len(scores):
        rows = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return rows[np.argsort(-scores[rows], kind="stable")][: max(k, 0)]


def check_new(documents: Mapping[str, str], held: Container[str] = ()) -> None:
    """Refuse documents that are not text, or whose ids are held already."""
    for name, text in documents.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise InputError(f"Document {name!r} needs a string for its id and a string for its text.")
        if name in held:
            raise InputError(f"The pool already holds {name!r}. To replace it, remove it first.")


def check_held(ids: Iterable[str], held: Container[str]) -> set[str]:
    """The ids as a set, after checking that the pool holds each."""
    if isinstance(ids, str):
        raise InputError(f"remove takes a list of ids. Write remove([{ids!r}]).")
    wanted = set(ids)
    if missing := sorted(name for name in wanted if name not in held):
        raise InputError(f"The pool holds no {missing[0]!r}, so nothing was removed. Check the id.")
    return wanted
