import math
import random
import subprocess
import sys

import bm25s
import numpy as np
import pytest

from reflectgym import ToolSpec
from reflectgym.retrievers import RetrieverSettings, bm25, build_retriever, tool_text
from reflectgym.retrievers.text import terms

BM25 = RetrieverSettings("bm25")


def corpus(size):
    generator = random.Random(0)
    words = [f"w{n}" for n in range(40)]
    return {f"d{n}": " ".join(generator.choices(words, k=generator.randint(0, 9))) for n in range(size)}


def found(documents, query):
    return [hit.id for hit in build_retriever(BM25, documents).search(query, 10)]


def test_the_score_is_lucenes():
    (hit,) = build_retriever(BM25, {"a": "cat cat dog", "b": "dog"}).search("cat", 5)
    assert hit.score == pytest.approx(math.log(2) * 2 / (2 + 1.5 * (0.25 + 0.75 * 3 / 2)))


def test_small_and_large_pools_rank_alike(monkeypatch):
    documents, queries = corpus(120), [*corpus(60).values(), "unknown", "w1 w1 unknown"]
    small = build_retriever(BM25, documents).search_many(queries, 15)
    monkeypatch.setattr(bm25, "LARGE_POOL", 1)
    assert build_retriever(BM25, documents, save=False).search_many(queries, 15) == small
    assert sum(map(len, small)) > 500


@pytest.mark.parametrize("remembered", [3, 1000])
def test_the_index_is_the_one_that_bm25s_builds(monkeypatch, remembered):
    monkeypatch.setattr(bm25, "MOST_REMEMBERED", remembered)
    odd = [
        "Zoë's\u00a0getHTTPStatus, the\tZoe 's",
        "東京の天気 \u0301ﬁsh\u2028fish ¨fish",
        "of the",
        "\ud83d",
    ]
    texts = [*odd, *corpus(50).values()]
    ours, theirs = bm25.build_index(texts, 1.2, 0.6), bm25s.BM25(k1=1.2, b=0.6, dtype="float64")
    theirs.index([terms(text) for text in texts], create_empty_token=False, show_progress=False)
    assert ours.vocab_dict.keys() == theirs.vocab_dict.keys()
    for term in theirs.vocab_dict:
        assert ours.get_scores([term]).tolist() == theirs.get_scores([term]).tolist()


@pytest.mark.parametrize("k", [0, 1, 3, 7, 40, 41])
def test_the_best_are_those_of_a_full_sort_and_rounding_error_breaks_no_tie(k):
    generator = np.random.default_rng(k)
    for _ in range(50):
        levels = generator.integers(0, 5, 40)
        scores = levels * (1 + 1e-12 * generator.normal(size=40))
        ranked = sorted(np.flatnonzero(levels), key=lambda row: -levels[row])
        assert bm25._best(scores, k) == [(row, levels[row]) for row in ranked[:k]]


def test_a_term_in_most_of_a_tiny_pool_still_counts():
    assert found({"only": "paris"}, "paris") == ["only"]
    assert found({"a": "paris city", "b": "paris paris", "c": "rome"}, "paris") == ["b", "a"]


@pytest.mark.parametrize("size", [3, bm25.LARGE_POOL])
def test_no_hit_without_a_shared_term(size):
    for query in ["", "the of", "zebra", "🙂", "\ud83d"]:
        assert found(corpus(size), query) == []
    assert found(dict.fromkeys(corpus(size), ""), "w1") == []


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("get_stock_price", "stock prices"),
        ("getHTTPStatus", "status"),
        ("YouTube", "youtube"),
        ("Beyoncé", "BEYONCE"),
        ("東京の天気", "天気"),
        ("Москва", "москва"),
    ],
)
def test_spellings_match(text, query):
    assert found({"it": text, "other": "something else"}, query) == ["it"]


def test_tool_text_holds_nested_parameters_as_plain_words():
    inner = {"type": "array", "items": {"properties": {"zipCode": {"description": "Five digits."}}}}
    spec = ToolSpec("geo.findPlace", "Look it up.", {"properties": {"home_address": inner, "any": True}})
    assert tool_text(spec) == "geo find Place. Look it up. home address. zip Code: Five digits. any"


def test_a_large_index_is_found_again_without_pickle(cache, monkeypatch):
    documents = corpus(bm25.LARGE_POOL)
    build_retriever(BM25, documents, save=False)
    assert not cache.exists()
    first = found(documents, "w1 w2")
    assert {path.suffix for path in cache.glob("bm25/*/[!.]*")} == {".npy", ".json"}
    assert found({**documents, "d0": "zebra"}, "zebra") == ["d0"]
    monkeypatch.delattr(bm25, "build_index")
    assert found(documents, "w1 w2") == first


@pytest.mark.parametrize("query", ["", "unheard", "w1 unheard w2 w1", "東京 w3"])
def test_a_saved_index_scores_as_one_in_memory(query):
    texts = ["東京", *corpus(bm25.LARGE_POOL).values()]
    saved, unsaved = (bm25.large_scorer(texts, save)(terms(query)) for save in (True, False))
    assert saved.tolist() == unsaved.tolist()
    assert saved.any() == ("w" in query)


def test_bm25_imports_no_torch():
    code = (
        "import sys; from reflectgym.retrievers import *\n"
        "for n in 3, 600: build_retriever(RetrieverSettings(subquestions=True), "
        "{str(i): 'x' for i in range(n)}).search('x', 1)\n"
        "print({'torch', 'faiss', 'sentence_transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
