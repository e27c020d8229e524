import random

import pytest
import pytrec_eval

from reflectgym import InputError
from reflectgym.evaluation.retrieval.data import Query, RetrievalData
from reflectgym.evaluation.retrieval.scoring import CUTOFFS, evaluate_retrieval, score_ranking
from reflectgym.retrievers import RetrieverSettings

BM25 = RetrieverSettings()
TOOLS = {"weather": "rain forecast", "music": "play song"}


def test_metrics_equal_trec_evals():
    generator, pool = random.Random(0), [f"t{n}" for n in range(15)]
    gains = {
        f"q{n}": {
            tool: generator.choice([1, 1, 2, 3]) for tool in generator.sample(pool, generator.randint(1, 7))
        }
        for n in range(200)
    }
    rankings = {query: generator.sample(pool, generator.randint(1, 12)) for query in gains}
    run = {query: {tool: -float(rank) for rank, tool in enumerate(each)} for query, each in rankings.items()}
    expected = pytrec_eval.RelevanceEvaluator(gains, {"recall.3,5,10", "ndcg_cut.3,5,10"}).evaluate(run)
    for query, ranking in rankings.items():
        scores = score_ranking(ranking, gains[query])
        for k in CUTOFFS:
            assert scores[f"ndcg@{k}"] == pytest.approx(expected[query][f"ndcg_cut_{k}"])
            assert scores[f"recall@{k}"] == pytest.approx(expected[query][f"recall_{k}"])
            assert scores[f"complete@{k}"] == (expected[query][f"recall_{k}"] == 1)


def test_a_repeated_hit_is_refused():
    with pytest.raises(InputError, match="twice"):
        score_ranking(["a", "a"], {"a": 1, "b": 1})


def test_a_query_with_no_hit_counts_as_zero_and_gold_subquestions_are_not_used():
    leak = (Query("part", "play song", ("music",)),)
    data = RetrievalData(
        TOOLS, {"test": [Query("1", "rain", ("weather",)), Query("2", "jazz", ("music",), leak)]}
    )
    results = evaluate_retrieval(data, RetrieverSettings(subquestions=True), seen_tools={"weather"})
    assert results["n"] == 2
    assert set(results["metrics"].values()) == {0.5}
    # Clopper and Pearson's interval for one of two.
    assert results["intervals"]["ndcg@5"] == pytest.approx([1 - 0.975**0.5, 0.975**0.5])
    assert {name: part["metrics"]["ndcg@5"] for name, part in results["by"]["tools"].items()} == {
        "seen": 1,
        "unseen": 0,
    }


def test_a_limit_samples_the_whole_split_and_is_recorded():
    queries = [Query(str(n), "rain", ("weather" if n < 50 else "music",)) for n in range(100)]
    data = RetrievalData(TOOLS, {"dev": queries})
    some, every = evaluate_retrieval(data, BM25, None, 20), evaluate_retrieval(data, BM25, "dev", 500)
    assert (some["n"], some["protocol"]["tasks_in_split"], every["n"]) == (20, 100, 100)
    assert 0 < some["metrics"]["recall@3"] < 1
    assert some["protocol"]["data_fingerprint"] != every["protocol"]["data_fingerprint"]
    assert some == evaluate_retrieval(data, BM25, None, 20)


@pytest.mark.parametrize(
    ("split", "limit", "message"),
    [(None, None, "only a train split"), ("test", None, "not one of: train"), ("train", 0, "at least 1")],
)
def test_no_other_split_is_put_in_place(split, limit, message):
    with pytest.raises(InputError, match=message):
        evaluate_retrieval(
            RetrievalData(TOOLS, {"train": [Query("1", "rain", ("weather",))]}), BM25, split, limit
        )
