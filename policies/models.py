"""Loading a chat model and giving it a LoRA."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectgym.errors import InputError
from reflectgym.hub import TIMEOUT_SECONDS, reason
from reflectgym.policies.attention import enable_packing
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.settings import LoraSettings, PolicySettings
from reflectgym.progress import note


def load_policy(name: str, settings: PolicySettings, adapter: Path | None = None) -> LocalPolicy:
    """`name` is a folder or a model on the hub."""
    if not Path(name).is_dir():
        _check_on_hub(name)
    options = {"trust_remote_code": settings.trust_remote_code}
    try:
        # The template is checked before the weights are fetched.
        chat = ChatFormat(AutoTokenizer.from_pretrained(name, **options))
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, settings.dtype), **options)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't load model={name} ({reason(error)}). Give a chat model's name or folder."
        ) from error
    return as_policy(model, chat, settings, adapter)


def as_policy(
    model: Any, chat: ChatFormat, settings: PolicySettings, adapter: Path | None = None
) -> LocalPolicy:
    model = model.to(_device(settings.device))
    if obstacle := enable_packing(model):
        note(f"This model takes the plain path, one episode at a time, because {obstacle}.")
    if adapter is not None:
        if not (adapter / "adapter_model.safetensors").is_file():
            raise InputError(f"{adapter} holds no adapter. Did the run finish?")
        model = PeftModel.from_pretrained(model, str(adapter))
    return LocalPolicy(model.eval(), chat, settings)


def add_lora(policy: LocalPolicy, settings: LoraSettings, seed: int) -> None:
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=settings.targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        policy.model = get_peft_model(policy.model, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets}: {error}") from error


def save_adapter(policy: LocalPolicy, folder: Path) -> None:
    # Left to itself, PEFT asks the hub whether the vocabulary was resized.
    policy.model.save_pretrained(str(folder), selected_adapters=["default"], save_embedding_layers=False)


def _check_on_hub(name: str) -> None:
    """Loading retries an unreachable hub for minutes, so ask once. A cached model needs no hub."""
    try:
        if not isinstance(try_to_load_from_cache(name, "config.json"), str):
            get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=TIMEOUT_SECONDS)
            note(f"Downloading {name}.")
    except Exception as error:
        raise InputError(
            f"model={name} is not a folder, and the Hugging Face hub did not give it ({reason(error)}). "
            "Check the name and the connection, or set model= to a downloaded copy."
        ) from error


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"policy.device={name} is not available here. Try profile=cpu.") from error
