"""Choosing how far to trust the learnt vectors, on queries that the weights were not fitted to."""

from itertools import product
from statistics import fmean

import torch
from torch import Tensor

from reflectgym.evaluation.retrieval import CUTOFFS, score_ranking
from reflectgym.retrievers.dual import SAME_TOOL, SIMILAR_TOOL, DenseBranch
from reflectgym.trainers.retriever_examples import EncodedQueries

STRENGTHS = (0.0, 0.125, 0.25, 0.5, 1.0)


def tune_bonus(dense: DenseBranch, queries: EncodedQueries, tools: Tensor) -> None:
    """Set the bonus's strength, and which tools get it. Of equally good choices the more cautious wins."""

    def apply(choice: tuple[tuple[float, float], float]) -> None:
        dense.tool_span, dense.strength = map(torch.tensor, choice)

    def quality(choice: tuple[tuple[float, float], float]) -> float:
        apply(choice)
        return fmean(row["ndcg@5"] for row in score_encoded(dense, queries, tools))

    apply(max(product((SAME_TOOL, SIMILAR_TOOL), STRENGTHS), key=quality))


@torch.no_grad()
def score_encoded(dense: DenseBranch, queries: EncodedQueries, tools: Tensor) -> list[dict[str, float]]:
    scores = dense.query_vectors(queries.vectors, queries.tokens) @ dense.tool_vectors(tools).T
    rankings = scores.topk(min(max(CUTOFFS), len(tools))).indices.tolist()
    return [
        score_ranking(list(map(str, ranking)), {str(row): 1 for row in gold.tolist()})
        for ranking, gold in zip(rankings, queries.gold, strict=True)
    ]
