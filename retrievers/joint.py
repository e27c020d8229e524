"""The joint model and its loss: contrastive + weight x generative."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from reflectgym.retrievers.dual import BONUS_SCALE, LEARNT_WIDTH, DenseBranch
from reflectgym.retrievers.generative import RQVAE, CodeGenerator

EXCLUDED = -1e4  # finite, so that a query with no negative at all has a gradient of 0 and not NaN


class Batch(NamedTuple):
    queries: Tensor  # general vectors
    tokens: Sequence[Tensor]  # of each query
    tools: Tensor  # general vectors of the batch's gold tools, and of other negatives
    gold: Tensor  # queries x tools, true or false


def contrastive_loss(logits: Tensor, gold: Tensor) -> Tensor:
    """Each gold tool competes with the query's negatives alone, never with its other gold tools."""
    negatives = logits.masked_fill(gold, EXCLUDED).logsumexp(1, keepdim=True)
    return ((softplus(negatives - logits) * gold).sum(1) / gold.sum(1)).mean()


class JointModel(nn.Module):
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
        """`loss`, and each of its terms."""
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
