"""The generative branch, for training only: tools become codewords, which a query has to predict."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from vector_quantize_pytorch import ResidualVQ

LATENT, HIDDEN = 32, 128
COMMITMENT = 0.25


class Quantised(NamedTuple):
    codes: Tensor  # tools x levels
    reconstruction: Tensor
    commitment: Tensor


class RQVAE(nn.Module):
    def __init__(self, width: int, levels: int, codes: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(width, HIDDEN),
            nn.GELU(),
            nn.Linear(HIDDEN, LATENT),
            nn.LayerNorm(LATENT, elementwise_affine=False),
        )
        self.quantiser = ResidualVQ(
            dim=LATENT,
            num_quantizers=levels,
            codebook_size=codes,
            commitment_weight=COMMITMENT,
            kmeans_init=True,
            dead_code_threshold_ratio=0.05,
            rotation_trick=False,
        )
        self.decoder = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, width))

    def forward(self, tools: Tensor) -> Quantised:
        latent, codes, commitment = self.quantiser(self.encoder(tools)[None])
        # A target that could move would be easiest to rebuild if all tools collapsed into one.
        error = (self.decoder(latent[0]) - tools.detach()).square().sum(-1).mean()
        return Quantised(codes[0], error, commitment.sum())


class CodeGenerator(nn.Module):
    """Predicts a tool's codewords one at a time, from the query vector and the codewords so far."""

    def __init__(self, width: int, levels: int, codes: int) -> None:
        super().__init__()
        self.codes = codes
        self.condition = nn.Linear(width, HIDDEN)
        self.previous = nn.Embedding(1 + (levels - 1) * codes, HIDDEN)  # row 0 starts a sequence
        self.recurrence = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.heads = nn.ModuleList(nn.Linear(HIDDEN, codes) for _ in range(levels))

    def forward(self, queries: Tensor, codes: Tensor) -> Tensor:
        """The negative log-likelihood of each codeword, pairs x levels."""
        earlier = 1 + codes[:, :-1] + self.codes * torch.arange(codes.shape[1] - 1)
        inputs = self.previous(torch.cat([torch.zeros_like(codes[:, :1]), earlier], dim=1))
        states, _ = self.recurrence(inputs + self.condition(queries * queries.shape[-1] ** 0.5)[:, None])
        logits = torch.stack([head(states[:, level]) for level, head in enumerate(self.heads)], dim=-1)
        return cross_entropy(logits, codes, reduction="none")


def codebook_statistics(codes: Tensor, size: int) -> dict[str, float]:
    """The share of each level's codes in use, and the share of tools whose sequence another tool has too."""
    counts = codes.unique(dim=0, return_counts=True)[1]
    use = {f"codebook_use_{level}": len(column.unique()) / size for level, column in enumerate(codes.T, 1)}
    return {**use, "collisions": counts[counts > 1].sum().item() / len(codes)}
