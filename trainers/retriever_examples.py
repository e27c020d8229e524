"""Training examples. The starting encoder is frozen, so each text goes through it once."""

import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from reflectgym.evaluation.retrieval_data import Query
from reflectgym.retrievers.encoder import Encoder
from reflectgym.retrievers.general import GeneralPooling
from reflectgym.retrievers.joint import Batch


@dataclass(frozen=True)
class Examples:
    general: GeneralPooling
    queries: Tensor  # general vectors
    tokens: list[Tensor]
    gold: list[Tensor]  # for each query, rows of `tools`
    tools: Tensor  # general vectors: first the tools that are gold for some query, then distractors
    known: int  # how many are gold

    def query_means(self) -> Tensor:
        """For each gold tool, the direction of the mean of its queries."""
        sums = torch.zeros(self.known, self.queries.shape[1])
        for query, rows in zip(self.queries, self.gold, strict=True):
            sums[rows] += query
        return normalize(sums, dim=-1)

    def batch(self, rows: Tensor, gates: Tensor, negatives: int, generator: torch.Generator) -> Batch:
        gold = [self.gold[row] for row in rows]
        drawn = torch.randperm(len(self.tools), generator=generator)[:negatives]
        columns = torch.cat([*gold, drawn]).unique()
        is_gold = torch.zeros(len(rows), len(columns), dtype=torch.bool)
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in gold]))
        is_gold[owners, torch.searchsorted(columns, torch.cat(gold))] = True
        tokens = [self.tokens[row] for row in rows]
        return Batch(self.queries[rows], tokens, self.tools[columns], gates[columns], is_gold)


def encode_examples(
    encoder: Encoder,
    pool: Mapping[str, str],
    queries: Sequence[Query],
    hidden: Collection[str],
    max_distractors: int,
) -> Examples:
    """Queries and their sub-questions. Equal texts are merged, so no gold tool is ever its query's negative."""
    gold: dict[str, set[str]] = defaultdict(set)
    for query in queries:
        for example in (query, *query.subquestions):
            gold[example.text].update(pool[tool] for tool in example.gold)
    known = set().union(*gold.values())
    others = sorted({text for name, text in pool.items() if name not in hidden} - known)
    tools = sorted(known) + random.Random(0).sample(others, min(len(others), max_distractors))
    rows = {text: row for row, text in enumerate(tools)}

    texts = list(gold)
    tokens = encoder.tokens(texts, "query")
    general = GeneralPooling(encoder)
    general.fit(tokens, encoder.tokens(tools, "document"))
    return Examples(
        general=general,
        queries=encoder.pooled(texts, "query", general),
        tokens=tokens,
        gold=[torch.tensor(sorted(rows[tool] for tool in gold[text])) for text in texts],
        tools=encoder.pooled(tools, "document", general),
        known=len(known),
    )
