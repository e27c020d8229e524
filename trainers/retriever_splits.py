"""Which queries a retriever trains on, and which it is scored on."""

import random
from collections import Counter
from dataclasses import dataclass
from math import ceil
from statistics import median

from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval_data import HELD_OUT, Query, RetrievalData
from reflectgym.trainers.retriever_settings import RetrieverTraining

SHARE_WITHOUT_TEST = 0.1  # held out when the data has no other split to score on
TUNING_SHARE, FEWEST_FOR_TUNING, MOST_FOR_TUNING = 0.1, 20, 400
COMMON_TOOL = 0.02  # to hold out a tool that more of the queries need would cost too many of them


@dataclass(frozen=True)
class Splits:
    train_name: str
    train: list[Query]
    test_name: str
    test: list[Query]
    hidden_tools: frozenset[str] = frozenset()  # training sees nothing of these, not even as negatives
    left_out: int = 0  # train queries that also stand in the test split


def choose_splits(data: RetrievalData, settings: RetrieverTraining) -> Splits:
    name = settings.train_split or next((n for n in ("train", "dev", "all") if data.queries.get(n)), "train")
    queries = data.split(name)
    if settings.held_out_queries or settings.held_out_tools:
        return hold_out(name, queries, settings.held_out_queries, settings.held_out_tools)
    trained_on = {(query.id, query.text) for query in queries}
    apart = [
        split
        for split, others in data.queries.items()
        if trained_on.isdisjoint((query.id, query.text) for query in others)
    ]
    if test_name := data.test_split(among=apart):
        reported = {query.key for query in data.split(test_name)}
        if not (train := [query for query in queries if query.key not in reported]):
            raise InputError(f"Every query of split {name} also stands in {test_name}, so none is left.")
        return Splits(name, train, test_name, data.split(test_name), left_out=len(queries) - len(train))
    return hold_out(name, queries, SHARE_WITHOUT_TEST, 0)


def set_aside(queries: list[Query]) -> tuple[list[Query], list[Query]]:
    """Queries to fit the weights on, and a few to choose the bonus on, where there are enough to spare."""
    distinct = len({query.text for query in queries})
    if distinct * TUNING_SHARE < FEWEST_FOR_TUNING:
        return queries, []
    splits = hold_out("train", queries, min(TUNING_SHARE, MOST_FOR_TUNING / distinct), 0)
    return splits.train, splits.test


def hold_out(name: str, queries: list[Query], query_share: float, tool_share: float) -> Splits:
    """The slice doesn't depend on the run's seed, so that runs can be compared on it."""
    generator = random.Random(0)
    uses = Counter(tool for query in queries for tool in query.needed)
    most = max(COMMON_TOOL * len(queries), median(uses.values()))
    rare = sorted(tool for tool, count in uses.items() if count <= most)
    hidden = frozenset(generator.sample(rare, min(len(rare), ceil(tool_share * len(uses)))))
    # By key, so that a repeated query is never on both sides.
    held = {query.key for query in queries if query.needed & hidden}
    rest = list(dict.fromkeys(q.key for q in sorted(queries, key=lambda q: q.text) if q.key not in held))
    held.update(generator.sample(rest, ceil(query_share * len(rest))))
    train = [query for query in queries if query.key not in held]
    if not train:
        raise InputError(
            f"Holding out leaves none of the {len(queries)} queries of split {name} to train on. "
            "Add queries, or lower algo.held_out_queries and algo.held_out_tools."
        )
    return Splits(name, train, HELD_OUT, [query for query in queries if query.key in held], hidden)
