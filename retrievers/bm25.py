"""Lucene's BM25, by rank-bm25 for small pools and by bm25s for large ones. Both give the same scores."""

import math
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
from rank_bm25 import BM25Okapi
from scipy import sparse

from reflectgym.errors import InputError
from reflectgym.io.cache import cached, fingerprint
from reflectgym.io.text_table import TextTable
from reflectgym.progress import progress
from reflectgym.retrievers.base import Hit, Retriever, check_held, check_new, top_rows
from reflectgym.retrievers.text import TERMS_VERSION, terms

MOST_REMEMBERED = 2_000_000  # words
_NUMBER = np.dtype(np.intc)


class _TermNumbers(dict[str, bytes]):
    """The numbers of the terms in each stretch of text between spaces."""

    def __init__(self) -> None:
        self.vocabulary: dict[str, int] = {}

    def __missing__(self, word: str) -> bytes:
        if len(self) >= MOST_REMEMBERED:
            self.clear()
        numbers = [self.vocabulary.setdefault(term, len(self.vocabulary)) for term in terms(word)]
        return self.setdefault(word, array(_NUMBER.char, numbers).tobytes())


def build_index(texts: Iterable[str], k1: float, b: float) -> bm25s.BM25:
    """A bm25s index, built from sparse counts so that a large corpus fits in memory."""
    vocabulary, counts, lengths = _count(texts)
    holding = np.diff(counts.indptr)
    idf = [math.log(1 + (len(lengths) - n + 0.5) / (n + 0.5)) for n in holding.tolist()]
    scores = (k1 * ((1 - b) + b * lengths / lengths.mean()))[counts.indices]
    scores += counts.data
    np.divide(counts.data, scores, out=scores)
    scores *= np.repeat(idf, holding)
    index = bm25s.BM25(k1=k1, b=b, method="lucene", dtype="float64")
    index.scores = {
        "data": scores,
        "indices": counts.indices,
        "indptr": counts.indptr,
        "num_docs": len(lengths),
    }
    index.vocab_dict, index.nonoccurrence_array = vocabulary, None
    return index


def _count(texts: Iterable[str]) -> tuple[dict[str, int], sparse.csc_matrix, np.ndarray]:
    """Each term's number, how often each text holds it, and each text's length."""
    numbers, flat, ends = _TermNumbers(), bytearray(), array("q", [0])
    for text in texts:
        flat += b"".join(map(numbers.__getitem__, text.split()))
        ends.append(len(flat) // _NUMBER.itemsize)
    if not (vocabulary := numbers.vocabulary):
        raise InputError("The corpus has no words to search for.")
    numbers.clear()
    columns = np.frombuffer(flat, _NUMBER)
    counts = sparse.csr_matrix(
        (np.ones_like(columns), columns, ends), (len(ends) - 1, len(vocabulary))
    ).tocsc()
    counts.sum_duplicates()
    return vocabulary, counts, np.diff(ends)


K1, B = 1.5, 0.75
LARGE_POOL = 500  # rank-bm25 visits every document in Python for each term
SLOW_POOL = 50_000  # from here on, indexing shows its progress
DECIMALS = 9  # rounding error must not break a tie
SAVED_VERSION = 2  # part of the cache's key: raise it when `_save` changes
_DESCRIPTION = {"name": "bm25", "k1": K1, "b": B, "terms": TERMS_VERSION}

Scorer = Callable[[list[str]], np.ndarray]


class BM25Retriever(Retriever):
    """BM25 over documents in memory."""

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
        return [Hit(ids[row], score) for row, score in _best(scorer(terms(query)), k)]

    def add(self, documents: Mapping[str, str]) -> None:
        with self._changing:
            check_new(documents, self._documents)
            self._index({**self._documents, **documents}, save=False)

    def remove(self, ids: Iterable[str]) -> None:
        with self._changing:
            gone = check_held(ids, self._documents)
            self._index({name: text for name, text in self._documents.items() if name not in gone}, False)

    def describe(self) -> dict[str, Any]:
        return dict(_DESCRIPTION)


class StoredBM25(Retriever):
    """Over `count` texts that `key` stands for. They are read only to build the index. An id is a row."""

    def __init__(self, key: str, texts: Callable[[], Iterable[str]], count: int) -> None:
        def with_progress() -> Iterator[str]:
            with progress("Indexing", count) as advance:
                remaining = iter(texts())
                while batch := list(islice(remaining, 1000)):
                    yield from batch
                    advance(len(batch))

        self._scorer = _saved_scorer(key, with_progress if count >= SLOW_POOL else texts)

    def search(self, query: str, k: int) -> list[Hit]:
        return [Hit(str(row), score) for row, score in _best(self._scorer(terms(query)), k)]

    def describe(self) -> dict[str, Any]:
        return dict(_DESCRIPTION)


class _LuceneBM25(BM25Okapi):
    def _calc_idf(self, nd: dict[str, int]) -> None:
        # Okapi's own idf is zero or negative for a term in half of the pool, which is usual in a tiny one.
        self.idf = {term: math.log1p((self.corpus_size - n + 0.5) / (n + 0.5)) for term, n in nd.items()}


def small_scorer(texts: list[str]) -> Scorer:
    """Score with rank-bm25."""
    corpus = [terms(text) for text in texts]
    if not any(corpus):
        return lambda query: np.zeros(len(texts))
    index = _LuceneBM25(corpus, k1=K1, b=B)
    return lambda query: index.get_scores([term for term in query if term in index.idf]) / (K1 + 1)


def large_scorer(texts: list[str], save: bool) -> Scorer:
    """Score with bm25s. With `save`, the index is kept in the cache."""
    if not any(terms(text) for text in texts):
        return small_scorer(texts)
    if save:
        return _saved_scorer(fingerprint(texts), lambda: texts)
    index = build_index(texts, K1, B)
    return _scorer(index, index.get_tokens_ids)


def _saved_scorer(key: str, texts: Callable[[], Iterable[str]]) -> Scorer:
    key = fingerprint([SAVED_VERSION, TERMS_VERSION, K1, B, version("bm25s"), version("pystemmer"), key])
    return cached("bm25", key, lambda folder: _save(build_index(texts(), K1, B), folder), _open)


def _save(index: bm25s.BM25, folder: Path) -> None:
    TextTable.write(folder / "terms.npy", index.vocab_dict)  # which is in the order of its ids
    index.vocab_dict = {}
    index.save(folder, show_progress=False)


def _open(folder: Path) -> Scorer:
    table = TextTable(folder / "terms.npy")
    index = bm25s.BM25.load(folder, mmap=True, load_vocab=False, show_progress=False)
    return _scorer(index, lambda query: [row for term in query for row in table.rows_of(term)])


def _scorer(index: bm25s.BM25, ids_of: Callable[[list[str]], list[int]]) -> Scorer:
    def score(query: list[str]) -> np.ndarray:
        known = ids_of(query)
        return index.get_scores_from_ids(known) if known else np.zeros(index.scores["num_docs"])

    return score


def _best(scores: np.ndarray, k: int) -> list[tuple[int, float]]:
    floor = 0.0
    if 0 < k <= len(scores):
        # Each of k blocks has a score as high as this, so no lower one need be ranked.
        floor = scores[: len(scores) // k * k].reshape(k, -1).max(axis=1).min() - 2 * 10.0**-DECIMALS
    matched = np.flatnonzero(scores > max(floor, 0))
    scores = scores[matched].round(DECIMALS)
    return [(int(matched[row]), float(scores[row])) for row in top_rows(scores, k)]
