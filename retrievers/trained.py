"""A trained encoder, and its place in a run folder. Only the dense branch is read."""

import json
import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, dropout, normalize

from reflectgym.errors import InputError
from reflectgym.io.cache import fingerprint
from reflectgym.io.files import read_records, write_atomically
from reflectgym.retrievers.encoder import Encoder, Side, token_ids, weights_digest

RAREST = 1 / 500  # tokens rarer than this weigh about the same
LEAD = 16  # a tool's token this far in weighs half, since a name and a purpose come before the details
PROBE = "Find tomorrow's weather for a city."


class GeneralPooling(nn.Module):
    """Two halves: the encoder's token states, for meaning, and its whitened word embeddings, for exact words.

    Each is a sum in which a token weighs more the rarer it was in training. A tool's later tokens weigh less.
    """

    rarity: Tensor
    words: Tensor

    def __init__(self, encoder: Encoder, lead: float = LEAD) -> None:
        super().__init__()
        self.lead = lead
        self.register_buffer(
            "words", encoder.model.transformers_model.get_input_embeddings().weight.detach().float().cpu()
        )
        self.register_buffer("rarity", torch.ones(len(self.words)))
        with torch.no_grad():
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

    def forward(self, features: dict[str, Tensor], side: Side) -> Tensor:
        tokens, present = features["input_ids"].cpu(), features["attention_mask"].cpu().bool()
        repeats = ((tokens[:, :, None] == tokens[:, None]) & present[:, None]).sum(-1).clamp(min=1)
        weights = (self.rarity[tokens] * present / repeats.sqrt())[:, None]
        if side == "document":
            weights = weights / (1 + (present.cumsum(1) - 1).clamp(min=0) / self.lead)[:, None]
        if self.averages:
            meaning = (weights @ features["token_embeddings"].float().cpu())[:, 0]
        else:
            meaning = features["sentence_embedding"].float().cpu()
        words = (weights @ self.words[tokens])[:, 0]
        return normalize(torch.cat([normalize(meaning, dim=-1), normalize(words, dim=-1)], dim=-1), dim=-1)


HIDDEN, BAG_WIDTH, LEARNT_WIDTH = 512, 128, 128
BAG_GAIN = 3.0  # a token is in few batches, so its row has to move further in each
BONUS_SCALE = 2.0
# Cosines over which the bonus fades in.
SAME_TOOL, SIMILAR_TOOL = (0.85, 0.95), (0.5, 0.7)  # to the nearest gold tool of training
KNOWN_QUERY = (0.3, 0.45)  # to the nearest mean of one tool's training queries
SURE = (0.0, 0.2)  # of the learnt vectors, for the best tool of training


class QueryEncoder(nn.Module):
    """Maps a query's general vector and its tokens to a learnt vector."""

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
    """Maps a tool's general vector to a learnt vector."""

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
        """The general vectors, with a learnt part for tools like those of training."""
        gate = _fade(general, self.known_tools, self.tool_span.tolist())
        return torch.cat([general, gate * self.tool_encoder(general)], dim=-1)

    def query_vectors(self, general: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        """The general vectors, with a learnt part for queries like those of training."""
        learnt = self.query_encoder(general, tokens)
        gate = _fade(general, self.known_queries, KNOWN_QUERY) * _fade(learnt, self.known_learnt, SURE)
        return torch.cat([general, BONUS_SCALE * self.strength * gate * learnt], dim=-1)


def _unit_variance(vectors: Tensor) -> Tensor:
    return vectors * vectors.shape[-1] ** 0.5


def _fade(vectors: Tensor, known: Tensor, span: Sequence[float]) -> Tensor:
    nearest = torch.cat([(chunk @ known.T).amax(1, keepdim=True) for chunk in vectors.split(1024)])
    return ((nearest - span[0]) / (span[1] - span[0])).clamp(0, 1)


FORMAT = 2  # raise it, and go on reading the old one, when a constant above changes
LEAD_OF_FORMAT = {1: math.inf, 2: LEAD}
FOLDER = "retriever"
MANIFEST, WEIGHTS, BASE = "retriever.json", "dense.safetensors", "encoder"

_loading = threading.Lock()


class TrainedEncoder(Encoder):
    """The encoder that a run of `algo=retriever` saved."""

    def __init__(self, folder: Path) -> None:
        if (stored := read_records(folder / MANIFEST)[0].get("format")) not in tuple(LEAD_OF_FORMAT):
            raise InputError(f"{folder} was written by a newer reflectgym. Upgrade to open it.")
        super().__init__(str(folder.resolve() / BASE))
        self.name = str(folder.parent if folder.name == FOLDER else folder)
        self.general = GeneralPooling(self, LEAD_OF_FORMAT[stored])
        try:
            weights = load_file(folder / WEIGHTS)
            # Loading must not disturb the random numbers of a policy's training.
            with torch.random.fork_rng(devices=[]):
                known = len(weights["dense.known_tools"])
                self.dense = DenseBranch(self.general.width, len(self.general.words), known).eval()
            parts = _parts(self.general, self.dense)
            parts.load_state_dict(weights, assign=True)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(
                f"Can't read {folder / WEIGHTS}: {error}. Copy it again or train again."
            ) from error
        self.fingerprint = fingerprint([stored, self.fingerprint, weights_digest(parts)])

    @torch.no_grad()
    def encode(self, texts: Sequence[str], side: Side) -> np.ndarray:
        def vectors(features: dict[str, Tensor], side: Side) -> Tensor:
            if side == "document":
                return self.dense.tool_vectors(self.general(features, side))
            return self.dense.query_vectors(self.general(features, side), token_ids(features))

        return self.pooled(texts, side, vectors).numpy()


def _parts(general: GeneralPooling, dense: DenseBranch) -> nn.Module:
    return nn.ModuleDict({"general": general, "dense": dense})


def save_encoder(run: Path, base: Encoder, general: GeneralPooling, dense: DenseBranch) -> Path:
    """The transformer is copied in, so that the run still opens when its source is gone or changed."""
    folder = run / FOLDER
    base.model.save(str(folder / BASE), create_model_card=False)
    save_file(_parts(general, dense).state_dict(), folder / WEIGHTS)
    # Last, as its presence says that the rest is whole.
    write_atomically(folder / MANIFEST, json.dumps({"format": FORMAT, "started_from": base.name}) + "\n")
    return folder


def load_encoder(name: str) -> Encoder:
    """An encoder by its name or folder, or the one that a run trained. Retrievers share one copy."""
    path = Path(name).expanduser()
    changed = max((file.stat().st_mtime_ns for file in path.iterdir()), default=0) if path.is_dir() else None
    with _loading:
        return _load(name, None if changed is None else (path.resolve(), changed))


@lru_cache(maxsize=2)
def _load(name: str, version: object) -> Encoder:
    path = Path(name).expanduser()
    for folder in (path / FOLDER, path):
        if (folder / MANIFEST).is_file():
            return TrainedEncoder(folder)
    if (path / "config.yaml").is_file() and not (path / "config.json").is_file():
        raise InputError(f"The run {name} holds no trained retriever. Give a finished run of algo=retriever.")
    return Encoder(name)
