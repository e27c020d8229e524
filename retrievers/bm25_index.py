"""Building a bm25s index for millions of texts. Its own build has a step of Python for each word."""

import math
from array import array
from collections.abc import Iterable

import bm25s
import numpy as np
from scipy import sparse

from reflectgym.errors import InputError
from reflectgym.retrievers.text import terms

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
