"""A trained encoder, and its place in a run folder. Only the dense branch is read."""

import json
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from reflectgym.cache import fingerprint
from reflectgym.errors import InputError
from reflectgym.files import read_records, write_atomically
from reflectgym.retrievers.dual import DenseBranch
from reflectgym.retrievers.encoder import Encoder, Side, token_ids, weights_digest
from reflectgym.retrievers.general import GeneralPooling

FORMAT = 1  # raise it, and go on reading the old one, when a constant of dual.py or general.py changes
FOLDER = "retriever"
MANIFEST, WEIGHTS, BASE = "retriever.json", "dense.safetensors", "encoder"

_loading = threading.Lock()


class TrainedEncoder(Encoder):
    def __init__(self, folder: Path) -> None:
        if read_records(folder / MANIFEST)[0].get("format") != FORMAT:
            raise InputError(f"{folder} was written by a newer reflectgym. Upgrade to open it.")
        super().__init__(str(folder.resolve() / BASE))
        self.name = str(folder.parent if folder.name == FOLDER else folder)
        self.general = GeneralPooling(self)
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
        self.fingerprint = fingerprint([FORMAT, self.fingerprint, weights_digest(parts)])

    @torch.no_grad()
    def encode(self, texts: Sequence[str], side: Side) -> np.ndarray:
        def vectors(features: dict[str, Tensor]) -> Tensor:
            if side == "document":
                return self.dense.tool_vectors(self.general(features))
            return self.dense.query_vectors(self.general(features), token_ids(features))

        return self.pooled(texts, side, vectors).numpy()


def _parts(general: GeneralPooling, dense: DenseBranch) -> nn.Module:
    return nn.ModuleDict({"general": general, "dense": dense})


def save_encoder(run: Path, base: Encoder, general: GeneralPooling, dense: DenseBranch) -> Path:
    """The starting encoder is copied in, so that the run still opens when its source is gone or changed."""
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
