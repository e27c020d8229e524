"""Scoring a retriever. Recall and nDCG are trec_eval's."""

import math
import random
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from reflectgym.errors import InputError, check_range
from reflectgym.evaluation.results import RetrievalScope, make_retrieval_results
from reflectgym.evaluation.retrieval.data import HELD_OUT, Query, RetrievalData, queries_fingerprint
from reflectgym.evaluation.statistics import summarise
from reflectgym.progress import note, progress
from reflectgym.retrievers import Retriever, RetrieverSettings, build_retriever
from reflectgym.storage.results import Results

CUTOFFS = (3, 5, 10)
QUERIES_AT_ONCE = 512


def score_ranking(ranking: Sequence[str], gains: Mapping[str, int]) -> dict[str, float]:
    """One query's metrics. `gains` holds each gold tool's grade."""
    if len(set(ranking)) < len(ranking):
        raise InputError(f"The retriever returned an id twice, in {list(ranking)}. Return each once.")
    ideal = sorted(gains.values(), reverse=True)
    scores = {}
    for k in CUTOFFS:
        found = [gains.get(name, 0) for name in ranking[:k]]
        count = sum(gain > 0 for gain in found)
        scores[f"recall@{k}"] = count / len(gains)
        scores[f"ndcg@{k}"] = _discounted(found) / _discounted(ideal[:k])
        scores[f"complete@{k}"] = float(count == len(gains))
    return scores


def _discounted(gains: Iterable[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def score_queries(retriever: Retriever, queries: Sequence[Query]) -> list[dict[str, float]]:
    """A row of metrics for each query. The retriever sees the query's text and nothing else."""
    rows = []
    with progress("Searching", len(queries)) as advance:
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            batch = queries[start : start + QUERIES_AT_ONCE]
            results = retriever.search_many([query.text for query in batch], max(CUTOFFS))
            for query, hits in zip(batch, results, strict=True):
                rows.append(score_ranking([hit.id for hit in hits], query.gains))
            advance(len(batch))
    return rows


def evaluate_retrieval(
    data: RetrievalData,
    settings: RetrieverSettings,
    split: str | None = None,
    limit: int | None = None,
    seen_tools: Set[str] | None = None,
    refused: Collection[str] = (),
) -> Results:
    """Score a retriever on one split, searching the whole pool.

    Args:
        data: The tools and the queries.
        settings: The retriever to build.
        split: By default, the data's test split.
        limit: The size of a fixed sample of the queries.
        seen_tools: The tools seen in training. `by` then scores apart the queries that need only those.
        refused: The keys of the queries that the retriever was trained on.

    Returns:
        The scores and their protocol.

    Raises:
        InputError: There is no such split, or some of its queries are `refused`.
    """
    split = split or data.test_split()
    if split is None:
        raise InputError(f"{data.source} has only a train split. To score on that, name it as the split.")
    queries = data.split(split)
    if limit is not None:
        check_range("eval.limit", limit, 1)
        # Files are often sorted by tool or by difficulty, so their first rows are no fair sample.
        queries = random.Random(0).sample(queries, len(queries))[:limit] if limit < len(queries) else queries
    trained = data.keys_of(refused)
    if count := sum(query.key in trained for query in queries):
        raise InputError(
            f"The retriever was trained on {count} of these {len(queries)} queries, so the score would "
            f"mislead. Set eval.split={HELD_OUT} or another split, or eval.allow_trained=true."
        )
    if repeats := len(queries) - len({query.key for query in queries}):
        note(f"{repeats} of the {len(queries)} queries repeat another's text, and count as in trec_eval.")
    retriever = build_retriever(settings, data.tools)
    scope = RetrievalScope(
        data=data.source,
        data_fingerprint=queries_fingerprint(queries),
        corpus_fingerprint=data.pool_fingerprint(),
        pool_size=len(data.tools),
        split=split,
        tasks_in_split=len(data.split(split)),
        metric="ndcg@5",
        retriever=retriever.describe(),
    )
    rows = score_queries(retriever, queries)
    results = make_retrieval_results(summarise(rows), scope)
    if seen_tools is not None:
        groups: dict[str, list[dict[str, float]]] = {}
        for query, row in zip(queries, rows, strict=True):
            groups.setdefault("seen" if set(query.gold) <= seen_tools else "unseen", []).append(row)
        results["by"] = {"tools": {name: summarise(group) for name, group in sorted(groups.items())}}
    return results
