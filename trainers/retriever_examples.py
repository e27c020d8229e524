"""Training examples. The starting encoder is frozen, so each text goes through it once."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reflectgym.evaluation.retrieval_data import Query
from reflectgym.retrievers.encoder import Encoder
from reflectgym.retrievers.general import GeneralPooling
from reflectgym.retrievers.joint import Batch
from reflectgym.trainers.retriever_splits import set_aside


@dataclass(frozen=True)
class EncodedQueries:
    vectors: Tensor  # general vectors
    tokens: list[Tensor]
    gold: list[Tensor]  # for each query, rows of the tools


@dataclass(frozen=True)
class Examples:
    general: GeneralPooling
    train: EncodedQueries
    tuning: EncodedQueries | None
    tools: Tensor  # general vectors: first the tools that are gold in `train`, then distractors
    known: int  # how many are gold

    def query_means(self) -> Tensor:
        """For each gold tool, the direction of the mean of its queries."""
        sums = torch.zeros(self.known, self.general.width)
        for query, rows in zip(self.train.vectors, self.train.gold, strict=True):
            sums[rows] += query
        return normalize(sums, dim=-1)

    def batch(self, rows: Tensor, negatives: int, generator: torch.Generator) -> Batch:
        gold = [self.train.gold[row] for row in rows.tolist()]
        drawn = torch.randperm(len(self.tools), generator=generator)[:negatives]
        columns = torch.cat([*gold, drawn]).unique()
        is_gold = torch.zeros(len(rows), len(columns), dtype=torch.bool)
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in gold]))
        is_gold[owners, torch.searchsorted(columns, torch.cat(gold))] = True
        tokens = [self.train.tokens[row] for row in rows.tolist()]
        return Batch(self.train.vectors[rows], tokens, self.tools[columns], is_gold)


def encode_examples(
    encoder: Encoder,
    pool: Mapping[str, str],
    queries: list[Query],
    hidden: Collection[str],
    max_distractors: int,
) -> Examples:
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
            encoder.pooled(list(gold), "query", general),
            encoder.tokens(list(gold), "query"),
            [torch.tensor(sorted(rows[tool] for tool in needed)) for needed in gold.values()],
        )

    vectors = encoder.pooled(tools, "document", general)
    return Examples(general, encode(train), encode(tuning) if tuning else None, vectors, len(known))


def _gold_texts(queries: Iterable[Query], pool: Mapping[str, str]) -> dict[str, set[str]]:
    """Equal texts are merged, of queries and of tools, so that nothing gold is ever its query's negative."""
    gold: dict[str, set[str]] = defaultdict(set)
    for query in queries:
        gold[query.text].update(pool[tool] for tool in query.gold)
    return gold
