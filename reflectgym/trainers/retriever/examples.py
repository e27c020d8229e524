"""Training examples. Each text goes through the transformer once, and is kept with its vector."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval.data import HELD_OUT, Query, RetrievalData
from reflectgym.retrievers.encoder import Encoder
from reflectgym.retrievers.trained import GeneralPooling
from reflectgym.trainers.retriever.model import Batch
from reflectgym.trainers.retriever.settings import RetrieverTraining

SHARE_WITHOUT_TEST = 0.1  # held out when the data has no other split to score on
TUNING_SHARE, FEWEST_FOR_TUNING, MOST_FOR_TUNING = 0.1, 20, 400
COMMON_TOOL = 0.02  # to hold out a tool that more of the queries need would cost too many of them


@dataclass(frozen=True)
class Splits:
    """The queries to train on and those to report on, each with its split's name."""

    train_name: str
    train: list[Query]
    test_name: str
    test: list[Query]
    hidden_tools: frozenset[str] = frozenset()  # training sees nothing of these, not even as negatives
    left_out: int = 0  # train queries that also stand in the test split


def choose_splits(data: RetrievalData, settings: RetrieverTraining) -> Splits:
    """Choose the queries to train on, and others to report on. Without a test split, some are held out."""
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
    """Split the queries into those that fit the weights and, if there are enough, a few to tune the bonus."""
    distinct = len({query.text for query in queries})
    if distinct * TUNING_SHARE < FEWEST_FOR_TUNING:
        return queries, []
    splits = hold_out("train", queries, min(TUNING_SHARE, MOST_FOR_TUNING / distinct), 0)
    return splits.train, splits.test


def hold_out(name: str, queries: list[Query], query_share: float, tool_share: float) -> Splits:
    """Hold out some queries and tools. The choice ignores the run's seed, so that runs are comparable."""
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


@dataclass(frozen=True)
class EncodedQueries:
    """Queries as the transformer sees them, with their gold tools."""

    texts: list[str]
    vectors: Tensor  # general vectors
    tokens: list[Tensor]
    gold: list[Tensor]  # for each query, rows of the tools


@dataclass(frozen=True)
class Examples:
    """The encoded queries and tools that training reads."""

    general: GeneralPooling
    train: EncodedQueries
    tuning: EncodedQueries | None
    tools: Tensor  # general vectors: first the tools that are gold in `train`, then distractors
    tool_texts: list[str]
    known: int  # how many are gold

    def query_means(self) -> Tensor:
        """For each gold tool, the direction of the mean of its queries."""
        sums = torch.zeros(self.known, self.general.width)
        for query, rows in zip(self.train.vectors, self.train.gold, strict=True):
            sums[rows] += query
        return normalize(sums, dim=-1)

    def batch(self, rows: Tensor, negatives: int, generator: torch.Generator) -> Batch:
        """Make a batch of these train queries, with their gold tools and some random negatives."""
        gold = [self.train.gold[row] for row in rows.tolist()]
        drawn = torch.randperm(len(self.tools), generator=generator)[:negatives]
        columns = torch.cat([*gold, drawn]).unique()
        is_gold = torch.zeros(len(rows), len(columns), dtype=torch.bool)
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in gold]))
        is_gold[owners, torch.searchsorted(columns, torch.cat(gold))] = True
        tokens = [self.train.tokens[row] for row in rows.tolist()]
        return Batch(self.train.vectors[rows], tokens, self.tools[columns], is_gold, columns)


def encode_examples(
    encoder: Encoder,
    pool: Mapping[str, str],
    queries: list[Query],
    hidden: Collection[str],
    max_distractors: int,
) -> Examples:
    """Encode the queries, their gold tools, and other tools of the pool that are not hidden."""
    fitted, spare = set_aside(queries)
    train = _gold_texts((example for query in fitted for example in (query, *query.subquestions)), pool)
    tuning = _gold_texts(spare, pool)
    known = set().union(*train.values())
    tools = sorted(known) + sorted(set().union(*tuning.values()) - known)
    others = sorted({text for name, text in pool.items() if name not in hidden}.difference(tools))
    tools += random.Random(0).sample(others, min(len(others), max_distractors))
    rows = {text: row for row, text in enumerate(tools)}

    general = GeneralPooling(encoder)
    general.fit(encoder.tokens(list(train), "query"), encoder.tokens(tools, "document"))

    def encode(gold: dict[str, set[str]]) -> EncodedQueries:
        return EncodedQueries(
            list(gold),
            encoder.pooled(list(gold), "query", general),
            encoder.tokens(list(gold), "query"),
            [torch.tensor(sorted(rows[tool] for tool in needed)) for needed in gold.values()],
        )

    vectors = encoder.pooled(tools, "document", general)
    return Examples(general, encode(train), encode(tuning) if tuning else None, vectors, tools, len(known))


def _gold_texts(queries: Iterable[Query], pool: Mapping[str, str]) -> dict[str, set[str]]:
    """Map each query's text to its gold tools' texts. Equal texts merge, so gold is never a negative."""
    gold: dict[str, set[str]] = defaultdict(set)
    for query in queries:
        gold[query.text].update(pool[tool] for tool in query.gold)
    return gold
