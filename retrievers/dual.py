"""The dense branch: a query encoder and a tool encoder, both on top of the general vector.

A tool's score is the cosine of the general vectors plus a bonus, the scaled cosine of the learnt vectors.
The bonus fades to nothing for a tool or a query that is unlike all those of training.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize

HIDDEN, BAG_WIDTH, LEARNT_WIDTH = 512, 128, 128
BAG_GAIN = 3.0  # a token is in few batches, so its row has to move further in each
BONUS_SCALE = 2.0
# Cosines over which the bonus fades in.
SAME_TOOL, SIMILAR_TOOL = (0.85, 0.95), (0.5, 0.7)  # to the nearest gold tool of training
KNOWN_QUERY = (0.3, 0.45)  # to the nearest mean of one tool's training queries
SURE = (0.0, 0.2)  # of the learnt vectors, for the best tool of training


class QueryEncoder(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.general = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, HIDDEN))
        # From zero, so that a token which training never saw adds nothing.
        self.bag = nn.EmbeddingBag.from_pretrained(
            torch.zeros(vocabulary, BAG_WIDTH), freeze=False, mode="sum"
        )
        self.widen = nn.Linear(BAG_WIDTH, HIDDEN)
        self.out = nn.Sequential(
            nn.LayerNorm(HIDDEN), nn.GELU(), nn.Dropout(0.1), nn.Linear(HIDDEN, LEARNT_WIDTH)
        )

    def forward(self, general: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        flat, lengths = torch.cat(list(tokens)), torch.tensor([len(row) for row in tokens])
        weights = dropout(torch.full(flat.shape, BAG_GAIN), 0.15, self.training)
        bag = self.bag(flat, lengths.cumsum(0) - lengths, weights)
        return normalize(self.out(self.general(_unit_variance(general)) + self.widen(bag)), dim=-1)


class ToolEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, LEARNT_WIDTH))

    def forward(self, general: Tensor) -> Tensor:
        return normalize(self.layers(_unit_variance(general)), dim=-1)


class DenseBranch(nn.Module):
    """`known` is the number of tools that were gold in training."""

    known_tools: Tensor
    known_learnt: Tensor
    known_queries: Tensor
    tool_span: Tensor
    strength: Tensor

    def __init__(self, width: int, vocabulary: int, known: int) -> None:
        super().__init__()
        self.query_encoder = QueryEncoder(width, vocabulary)
        self.tool_encoder = ToolEncoder(width)
        self.register_buffer("known_tools", torch.zeros(known, width))
        self.register_buffer("known_learnt", torch.zeros(known, LEARNT_WIDTH))
        self.register_buffer("known_queries", torch.zeros(known, width))
        self.register_buffer("tool_span", torch.tensor(SAME_TOOL))
        self.register_buffer("strength", torch.tensor(1.0))

    def tool_vectors(self, general: Tensor) -> Tensor:
        gate = _fade(general, self.known_tools, self.tool_span.tolist())
        return torch.cat([general, gate * self.tool_encoder(general)], dim=-1)

    def query_vectors(self, general: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        learnt = self.query_encoder(general, tokens)
        gate = _fade(general, self.known_queries, KNOWN_QUERY) * _fade(learnt, self.known_learnt, SURE)
        return torch.cat([general, BONUS_SCALE * self.strength * gate * learnt], dim=-1)


def _unit_variance(vectors: Tensor) -> Tensor:
    return vectors * vectors.shape[-1] ** 0.5


def _fade(vectors: Tensor, known: Tensor, span: Sequence[float]) -> Tensor:
    nearest = torch.cat([(chunk @ known.T).amax(1, keepdim=True) for chunk in vectors.split(1024)])
    return ((nearest - span[0]) / (span[1] - span[0])).clamp(0, 1)
