"""Loading a chat model and giving it a LoRA."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectgym.errors import InputError
from reflectgym.hub import must_stay_offline, reason
from reflectgym.policies.attention import enable_packing
from reflectgym.policies.chat import ChatFormat
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.settings import LoraSettings, PolicySettings
from reflectgym.progress import note


def load_policy(name: str, settings: PolicySettings, adapter: Path | None = None) -> LocalPolicy:
    """`name` is a folder or a model on the hub."""
    _device(settings.device)
    if adapter is not None and not (adapter / "adapter_model.safetensors").is_file():
        raise InputError(f"{adapter} holds no adapter. Did the run finish, or reach that checkpoint?")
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
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, settings.dtype), **options)
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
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
        try:
            model = PeftModel.from_pretrained(model, str(adapter))
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"{adapter} is damaged, or is for another model ({reason(error)}). "
                "model= must be the one that the run trained."
            ) from error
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


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"policy.device={name} is not available here. Try profile=cpu.") from error
