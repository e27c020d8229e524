"""The warm start: supervised training on scripted demonstrations. Runs that share one compute it once."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reflectgym.inference import ranks
from reflectgym.inference.adapters import Model, has_adapters
from reflectgym.io.cache import cached, fingerprint
from reflectgym.io.files import json_lines, read_json_values
from reflectgym.policies.local import LocalPolicy
from reflectgym.progress import note
from reflectgym.storage.run_folder import LIBRARIES
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import trained_weights
from reflectgym.trainers.settings import WarmupSettings
from reflectgym.trainers.sft.examples import Example
from reflectgym.trainers.sft.trainer import train_sft

PHASE = "warm_start"
SAMPLED_WEIGHTS = 1021  # how many values of each tensor go into the cache's key
RECIPE_VERSION = 3  # part of the cache's key: raise it when `train_sft` changes


def warm_start(
    policy: LocalPolicy,
    examples: Sequence[Example],
    settings: WarmupSettings,
    seed: int,
    tracker: Tracker,
    gradient_checkpointing: bool = False,
) -> None:
    """Train a policy on examples, in place, or take the same result from the cache.

    Args:
        policy: The policy, whose model has the weights to train.
        examples: Each demonstration's or chat's sequences.
        settings: The `warmup.KEY=` settings.
        seed: The seed of the demonstrations' order and of dropout.
        tracker: Where metrics and snapshots go.
        gradient_checkpointing: Whether to compute activations again in the backward pass.
    """
    model = policy.model
    trained, was_cached = trained_weights(model), True

    def train(folder: Path | None = None) -> None:
        nonlocal was_cached
        was_cached = False
        train_sft(model, examples, settings, seed, tracker, PHASE, gradient_checkpointing)
        if folder:
            save_file(trained, folder / "weights.safetensors")
            logged = ({"step": step, **metrics} for step, metrics in tracker.logged(PHASE).items())
            (folder / "metrics.jsonl").write_text(json_lines(logged))

    def read(folder: Path) -> tuple[dict[str, torch.Tensor], list[dict[str, Any]]]:
        return load_file(folder / "weights.safetensors"), read_json_values(folder / "metrics.jsonl")

    # Several ranks would deadlock: one would wait at the cache's lock, and another for its gradients.
    # Whole models would fill the cache.
    if not settings.cache or ranks.count() > 1 or not has_adapters(model):
        return train()
    weights, lines = cached(PHASE, _key(model, examples, settings, seed), train, read)
    if was_cached:
        note("An earlier run made this very warm start, so it comes from the cache.")
        for name, weight in trained.items():
            weight.data.copy_(weights[name])
        for line in lines:
            tracker.log(PHASE, line.pop("step"), line)
    return None


def _key(model: Model, examples: Sequence[Example], settings: WarmupSettings, seed: int) -> str:
    """The cache's key. It samples the weights, since a name or a folder may come to hold another model."""
    lora = model.peft_config["default"]
    with torch.no_grad():
        samples = {
            name: weight.flatten()[:: 1 + weight.numel() // SAMPLED_WEIGHTS].tolist()
            for name, weight in model.named_parameters()
        }
    setup = [model.config.to_diff_dict(), model.device.type, model.dtype, lora.lora_alpha, lora.lora_dropout]
    recipe = [RECIPE_VERSION, [version(name) for name in LIBRARIES], asdict(settings) | {"data": None}, seed]
    return fingerprint([*setup, *recipe, samples, *([(s.ids, s.trained) for s in one] for one in examples)])
