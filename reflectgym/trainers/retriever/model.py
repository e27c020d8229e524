"""The joint retriever and its loss: a dense branch, and a generative branch that predicts tools' codes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus
from vector_quantize_pytorch import ResidualVQ

from reflectgym.retrievers.trained import BONUS_SCALE, LEARNT_WIDTH, DenseBranch

LATENT, HIDDEN = 32, 128
COMMITMENT = 0.25
EXCLUDED = -1e4  # finite, so that a query with no negative at all has a gradient of 0 and not NaN


class Quantised(NamedTuple):
    """The tools' codewords, and the RQ-VAE's two losses."""

    codes: Tensor  # tools x levels
    reconstruction: Tensor
    commitment: Tensor


class RQVAE(nn.Module):
    """A residual-quantised autoencoder, which gives each tool a short sequence of codewords."""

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
        """Quantise the tools' vectors, and rebuild them from their codewords."""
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


class Batch(NamedTuple):
    """The queries and the tools of one update."""

    queries: Tensor  # general vectors
    tokens: Sequence[Tensor]  # of each query
    tools: Tensor  # general vectors of the batch's gold tools, and of other negatives
    gold: Tensor  # queries x tools, true or false
    columns: Tensor  # the row of each tool among all of training's


def contrastive_loss(logits: Tensor, gold: Tensor) -> Tensor:
    """Each gold tool competes with the query's negatives alone, never with its other gold tools."""
    negatives = logits.masked_fill(gold, EXCLUDED).logsumexp(1, keepdim=True)
    return ((softplus(negatives - logits) * gold).sum(1) / gold.sum(1)).mean()


class JointModel(nn.Module):
    """Both branches. Only the dense one is saved and used to retrieve."""

    def __init__(
        self,
        dense: DenseBranch,
        *,
        temperature: float,
        calibration_weight: float,
        generative_weight: float,
        levels: int,
        codes: int,
    ) -> None:
        super().__init__()
        self.dense = dense
        self.rqvae = RQVAE(LEARNT_WIDTH, levels, codes)
        self.generator = CodeGenerator(LEARNT_WIDTH, levels, codes)
        self.temperature = temperature
        self.calibration_weight = calibration_weight
        self.generative_weight = generative_weight

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the total, under `loss`, and each of its terms."""
        queries = self.dense.query_encoder(batch.queries, batch.tokens)
        tools = self.dense.tool_encoder(batch.tools)
        general = batch.queries @ batch.tools.T / self.temperature
        bonus = BONUS_SCALE * queries @ tools.T / self.temperature

        # Tools added later get no bonus. So that gold outranks them, each negative also competes without one.
        rivals = general + softplus(bonus)
        contrastive = contrastive_loss(torch.where(batch.gold, general + bonus, rivals), batch.gold)
        # And so that they outrank wrong tools of training, those must get no bonus either.
        wrong = bonus.masked_fill(batch.gold, EXCLUDED)
        calibration = softplus(wrong.logsumexp(1)).mean()

        terms = {"contrastive": contrastive, "calibration": calibration}
        loss = contrastive + self.calibration_weight * calibration
        if self.generative_weight:
            generative = self._generative_terms(queries, tools, batch.gold)
            loss = loss + self.generative_weight * torch.stack(list(generative.values())).sum()
            terms |= generative
        return {"loss": loss, **terms}

    def _generative_terms(self, queries: Tensor, tools: Tensor, gold: Tensor) -> dict[str, Tensor]:
        quantised = self.rqvae(tools)
        rows, columns = gold.nonzero(as_tuple=True)
        return {
            "generative": self.generator(queries.index_select(0, rows), quantised.codes[columns]).mean(),
            # Codewords are discrete, so only these two give the RQ-VAE a gradient.
            "reconstruction": quantised.reconstruction,
            "commitment": quantised.commitment,
        }
