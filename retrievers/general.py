"""The general part of a trained vector. It holds nothing about any one tool, so it serves unseen ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from reflectgym.retrievers.encoder import Encoder

RAREST = 1 / 500  # tokens rarer than this weigh about the same
PROBE = "Find tomorrow's weather for a city."


class GeneralPooling(nn.Module):
    """Two halves: the encoder's token states, for meaning, and its whitened word embeddings, for exact words.

    Each is a sum in which a token weighs more the rarer it was in training.
    """

    rarity: Tensor
    words: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.register_buffer(
            "words", encoder.model.transformers_model.get_input_embeddings().weight.detach().float().cpu()
        )
        self.register_buffer("rarity", torch.ones(len(self.words)))
        probe = encoder.run([PROBE], "query")
        mean, sentence = probe["token_embeddings"].mean(1), probe["sentence_embedding"]
        # Only an encoder that was trained to average its tokens can have them weighed anew.
        self.averages = mean.shape == sentence.shape and cosine_similarity(mean, sentence).item() > 0.999
        self.width = sentence.shape[1] + self.words.shape[1]

    def fit(self, queries: Sequence[Tensor], tools: Sequence[Tensor]) -> None:
        """Take the tokens' rarity from the token ids of the training texts, and whiten the embeddings."""
        share = (self._share_of_texts(queries) + self._share_of_texts(tools)) / 2
        self.rarity = -torch.log((share + RAREST) / (1 + 2 * RAREST))
        variances, axes = torch.linalg.eigh(torch.cov(self.words.double().T))
        whitening = axes * (variances + 1e-3 * variances.mean()).rsqrt() @ axes.T
        self.words = normalize((self.words - self.words.mean(0)) @ whitening.float(), dim=-1)

    def _share_of_texts(self, texts: Sequence[Tensor]) -> Tensor:
        distinct = torch.cat([tokens.unique() for tokens in texts])
        return torch.bincount(distinct, minlength=len(self.words)) / len(texts)

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        tokens, present = features["input_ids"].cpu(), features["attention_mask"].cpu().bool()
        repeats = ((tokens[:, :, None] == tokens[:, None]) & present[:, None]).sum(-1).clamp(min=1)
        weights = (self.rarity[tokens] * present / repeats.sqrt())[:, None]
        if self.averages:
            meaning = (weights @ features["token_embeddings"].float().cpu())[:, 0]
        else:
            meaning = features["sentence_embedding"].float().cpu()
        words = (weights @ self.words[tokens])[:, 0]
        return normalize(torch.cat([normalize(meaning, dim=-1), normalize(words, dim=-1)], dim=-1), dim=-1)
