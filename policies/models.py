"""Loading a chat model and giving it a LoRA."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectgym.errors import InputError
from reflectgym.hub import must_stay_offline, reason
from reflectgym.policies.adapters import adapter_names, check_adapter, load_adapters
from reflectgym.policies.attention import enable_packing
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.ranks import whole_weights
from reflectgym.policies.settings import LoraSettings, PolicySettings
from reflectgym.policies.weights import check_weights, hub_revision
from reflectgym.progress import note


def load_policy(name: str, settings: PolicySettings, adapter: Path | None = None) -> LocalPolicy:
    """`name` is a folder or a model on the hub."""
    # On a CPU, transformers' hub kernels would only undo our own norms at each change of mode.
    kernels = {"use_kernels": False} if _device(settings.device).type == "cpu" else {}
    if adapter is not None:
        check_adapter(adapter)
    if (Path(name) / "adapter_config.json").is_file() or (Path(name) / "adapter").is_dir():
        raise InputError(
            f"model={name} holds an adapter, and no model. To evaluate a run, set run= to its folder."
        )
    options = {
        "trust_remote_code": settings.trust_remote_code,
        "local_files_only": must_stay_offline(name),
    }
    try:
        # The template is checked before the weights are fetched.
        chat = ChatFormat(AutoTokenizer.from_pretrained(name, **options))
        # With these two options, every fault of the weights is reported, and `check_weights` names them.
        model, loading = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=getattr(torch, settings.dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **kernels,
        )
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Can't load model={name} ({reason(error)}). Give a chat model's name or folder."
        ) from error
    check_weights(name, model, loading)
    policy = as_policy(model, chat, settings, adapter)
    policy.revision = hub_revision(name)
    return policy


def as_policy(
    model: Any, chat: ChatFormat, settings: PolicySettings, adapter: Path | None = None
) -> LocalPolicy:
    model = model.to(_device(settings.device))
    if obstacle := enable_packing(model):
        note(f"This model takes the plain path, one episode at a time, because {obstacle}.")
    if adapter is not None:
        model = load_adapters(model, adapter)
    return LocalPolicy(model.eval(), chat, settings)


def add_lora(policy: LocalPolicy, settings: LoraSettings, seed: int) -> None:
    layers = policy.model.config.get_text_config().num_hidden_layers
    # The backward pass ends at the lowest LoRA, so the layers below it cost half as much.
    bare = "|".join(map(str, range(layers - math.ceil(settings.depth * layers))))
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.targets or "all-linear",
        exclude_modules=rf"[^0-9]*\.({bare})\..*" if bare else None,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        policy.model = get_peft_model(policy.model, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets}: {error}") from error


def save_adapter(policy: LocalPolicy, folder: Path) -> None:
    # Left to itself, PEFT asks the hub whether the vocabulary was resized.
    names = adapter_names(policy.model)
    with whole_weights(policy.model):
        weights = dict(policy.model.named_parameters())
        policy.model.save_pretrained(
            str(folder), selected_adapters=names, save_embedding_layers=False, state_dict=weights
        )


@contextmanager
def with_adapters(base: LocalPolicy, folder: Path, names: Sequence[str]) -> Iterator[LocalPolicy]:
    """The same weights in memory, with saved adapters on them for a while."""
    model = load_adapters(base.model, folder, names)
    try:
        yield LocalPolicy(model, base.chat, base.settings, base.revision)
    finally:
        model.unload()


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"policy.device={name} is not available here. Try profile=cpu.") from error
