"""Lucene's BM25, by rank-bm25 for small pools and by bm25s for large ones. Both give the same scores."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from rank_bm25 import BM25Okapi

from reflectgym.cache import cached, fingerprint
from reflectgym.retrievers.base import Hit, Retriever, check_held, check_new, top_rows
from reflectgym.retrievers.text import TERMS_VERSION, terms

K1, B = 1.5, 0.75
LARGE_POOL = 500  # rank-bm25 visits every document in Python for each term
DECIMALS = 9  # rounding error must not break a tie

Scorer = Callable[[list[str]], np.ndarray]


class BM25Retriever(Retriever):
    def __init__(self, documents: Mapping[str, str], save: bool = True) -> None:
        check_new(documents)
        self._changing = threading.Lock()
        self._index(documents, save)

    def _index(self, documents: Mapping[str, str], save: bool) -> None:
        ids = sorted(documents)
        texts = [documents[name] for name in ids]
        self._documents = dict(documents)
        # One assignment, so that a search in another thread sees the old pool or the new one.
        self._pool = ids, large_scorer(texts, save) if len(ids) >= LARGE_POOL else small_scorer(texts)

    def search(self, query: str, k: int) -> list[Hit]:
        ids, scorer = self._pool
        scores = scorer(terms(query))
        matched = np.flatnonzero(scores > 0)
        scores = scores[matched].round(DECIMALS)
        return [Hit(ids[matched[row]], float(scores[row])) for row in top_rows(scores, k)]

    def add(self, documents: Mapping[str, str]) -> None:
        with self._changing:
            check_new(documents, self._documents)
            self._index({**self._documents, **documents}, save=False)

    def remove(self, ids: Iterable[str]) -> None:
        with self._changing:
            gone = check_held(ids, self._documents)
            self._index({name: text for name, text in self._documents.items() if name not in gone}, False)

    def describe(self) -> dict[str, Any]:
        return {"name": "bm25", "k1": K1, "b": B, "terms": TERMS_VERSION}


class _LuceneBM25(BM25Okapi):
    def _calc_idf(self, nd: dict[str, int]) -> None:
        # Okapi's own idf is zero or negative for a term in half of the pool, which is usual in a tiny one.
        self.idf = {term: math.log1p((self.corpus_size - n + 0.5) / (n + 0.5)) for term, n in nd.items()}


def small_scorer(texts: list[str]) -> Scorer:
    corpus = [terms(text) for text in texts]
    if not any(corpus):
        return lambda query: np.zeros(len(texts))
    index = _LuceneBM25(corpus, k1=K1, b=B)
    return lambda query: index.get_scores([term for term in query if term in index.idf]) / (K1 + 1)


def large_scorer(texts: list[str], save: bool) -> Scorer:
    import bm25s

    if not any(terms(text) for text in texts):
        return small_scorer(texts)

    def build() -> bm25s.BM25:
        vocabulary: dict[str, int] = {}
        corpus = [[vocabulary.setdefault(term, len(vocabulary)) for term in terms(text)] for text in texts]
        built = bm25s.BM25(k1=K1, b=B, method="lucene", dtype="float64", csc_backend="scipy")
        built.index((corpus, vocabulary), create_empty_token=False, show_progress=False)
        return built

    if save:
        key = fingerprint([TERMS_VERSION, K1, B, version("bm25s"), version("pystemmer"), *texts])
        index = cached(
            "bm25",
            key,
            lambda folder: build().save(folder, show_progress=False),
            lambda folder: bm25s.BM25.load(folder, show_progress=False),
        )
    else:
        index = build()

    def score(query: list[str]) -> np.ndarray:
        known = index.get_tokens_ids(query)
        return index.get_scores_from_ids(known) if known else np.zeros(len(texts))

    return score
