"""Sentence encoders: loading one, and telling one from another."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from reflectgym.errors import InputError, list_weights
from reflectgym.io.cache import fingerprint
from reflectgym.io.hub import must_stay_offline, without_bars
from reflectgym.progress import progress

Side = Literal["query", "document"]
Pooling = Callable[[dict[str, Tensor], Side], Tensor]
TOKENS_A_BATCH = 2048
QUIET_TEXTS = 1000  # fewer are encoded with no progress bar


class Encoder:
    """A sentence-transformers model, as it was published."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model = _load_model(name)
        if self.model.transformers_model is None:
            raise InputError(
                f"{name} has no transformer. Choose another encoder, or plug in your own retriever."
            )
        _check_whole(name, self.model)
        self.fingerprint = model_fingerprint(self.model)
        self._lock = threading.Lock()  # a fast tokenizer can't be used by two threads at once

    def encode(self, texts: Sequence[str], side: Side) -> np.ndarray:
        """A row for each of one or more texts. The inner product of a query and a document is their score."""
        return self.pooled(texts, side, _sentence_vectors).numpy()

    @torch.no_grad()
    def pooled(self, texts: Sequence[str], side: Side, pool: Pooling) -> Tensor:
        """A vector for each text, which `pool` makes of the model's outputs."""
        return self._pooled(texts, side, pool, TOKENS_A_BATCH)

    def _pooled(self, texts: Sequence[str], side: Side, pool: Pooling, tokens_a_batch: int) -> Tensor:
        # Equal texts are encoded once, so they tie exactly. Sorting by length saves padding.
        distinct = list(dict.fromkeys(texts))
        lengths = [len(tokens) for tokens in self.tokens(distinct, side)] if len(distinct) > 1 else [1]
        by_length = sorted(zip(lengths, distinct, strict=True), reverse=True)
        vectors = []
        quiet = len(distinct) < QUIET_TEXTS
        with nullcontext() if quiet else progress("Encoding", len(distinct)) as advance:
            for batch in _batches(by_length, tokens_a_batch):
                vectors.append(pool(self.run(batch, side), side).cpu())
                if advance:
                    advance(len(batch))
        rows = {text: row for row, (_, text) in enumerate(by_length)}
        return torch.cat(vectors)[[rows[text] for text in texts]]

    def run(self, texts: Sequence[str], side: Side) -> dict[str, Tensor]:
        """The model's outputs for one batch."""
        features = self._tokenize(texts, side)
        device = self.model.device
        return self._forward({k: v.to(device) if isinstance(v, Tensor) else v for k, v in features.items()})

    def _forward(self, features: dict[str, Any]) -> dict[str, Tensor]:
        return self.model(features)

    def tokens(self, texts: Sequence[str], side: Side) -> list[Tensor]:
        """The token ids of each text."""
        chunks = (texts[start : start + 256] for start in range(0, len(texts), 256))
        return [tokens for chunk in chunks for tokens in token_ids(self._tokenize(chunk, side))]

    def _tokenize(self, texts: Sequence[str], side: Side) -> dict[str, Any]:
        # JSON can hold half of a surrogate pair, which the tokenizer refuses.
        valid = [text.encode(errors="replace").decode() for text in texts]
        prompt = self.model.prompts.get(side) or self.model.prompts.get(self.model.default_prompt_name)
        with self._lock:
            return dict(self.model.preprocess(valid, prompt=prompt or None))


def _sentence_vectors(features: dict[str, Tensor], _: Side) -> Tensor:
    return torch.nn.functional.normalize(features["sentence_embedding"].float(), dim=-1)


def token_ids(features: dict[str, Tensor]) -> list[Tensor]:
    """Each text's tokens, without the padding."""
    rows = zip(features["input_ids"].cpu(), features["attention_mask"].cpu().bool(), strict=True)
    return [tokens[present] for tokens, present in rows]


def _batches(longest_first: list[tuple[int, str]], tokens_a_batch: int) -> Iterator[list[str]]:
    start = 0
    while start < len(longest_first):
        size = max(1, tokens_a_batch // max(longest_first[start][0], 1))
        yield [text for _, text in longest_first[start : start + size]]
        start += size


@without_bars()
def _load_model(name: str) -> SentenceTransformer:
    if not name.strip() or (name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir()):
        raise InputError(
            f"The encoder {name!r} is not a folder. Give a model's name, its folder or a run folder."
        )
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    offline = must_stay_offline(source)
    try:
        # Weights of another shape are left unloaded, for `_check_whole` to name.
        options = {"ignore_mismatched_sizes": True}
        return SentenceTransformer(
            source, local_files_only=offline, trust_remote_code=False, model_kwargs=options
        ).eval()
    except Exception as error:
        first, *rest = str(error).strip().splitlines() or [""]
        # torch names the faulty weights of a later module on the lines that follow.
        reason = " ".join([first, *(line.strip() for line in rest if "state_dict" in first)])[:400]
        raise InputError(
            f"Can't load the encoder {name}: {reason} Give the name or the folder of a sentence-transformers "
            "model, or the run folder of a trained retriever."
        ) from error


def _check_whole(name: str, model: SentenceTransformer) -> None:
    """transformers marks each weight that it has read, and draws the others at random."""
    drawn = [
        key
        for key, weight in model.transformers_model.named_parameters()
        # No sentence's vector passes through BERT's pooler, and many encoders come without it.
        if not getattr(weight, "_is_hf_initialized", False) and not key.startswith("pooler.")
    ]
    if drawn:
        raise InputError(
            f"The encoder {name} lacks, or has another shape for, {list_weights(drawn)}. Copy it again."
        )
    if set(model.tokenizer.get_vocab()) <= set(model.tokenizer.all_special_tokens):
        raise InputError(f"The tokenizer of the encoder {name} has no vocabulary. Copy its files again.")


def model_fingerprint(model: SentenceTransformer) -> str:
    """A digest of all that decides a model's vectors."""
    return fingerprint(
        [
            weights_digest(model),
            model.tokenizer.get_vocab(),
            model.prompts,
            model.max_seq_length,
            [module.get_config_dict() for module in list(model)[1:]],
        ]
    )


def weights_digest(module: torch.nn.Module) -> str:
    """The SHA-256 of a module's weights."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
