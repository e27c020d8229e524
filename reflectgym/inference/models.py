"""Loading a chat model, giving it a LoRA, and saving what was trained."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectgym.errors import InputError, list_weights
from reflectgym.inference.adapters import Model, adapter_names, check_adapter, has_adapters, load_adapters
from reflectgym.inference.attention import enable_packing
from reflectgym.inference.chat import ChatFormat
from reflectgym.inference.ranks import whole, whole_weights
from reflectgym.inference.settings import InferenceSettings, LoraSettings
from reflectgym.io.hub import must_stay_offline, reason, without_bars
from reflectgym.progress import note


def check_weights(name: str, model: Model, loading: Mapping[str, Any]) -> None:
    """Raise an `InputError` unless the model was loaded whole.

    `loading` is what `from_pretrained` reports. Weights that text doesn't use may be left over.
    """
    kinds = {_in_any_layer(key) for key in model.state_dict()}
    # Layers that predict further tokens are stored after the others, and no plain pass uses them.
    has_spare_layers = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    left_over = () if has_spare_layers else loading["unexpected_keys"]
    faults = {
        "lacks": loading["missing_keys"],
        "has another shape for": [key for key, *_ in loading["mismatched_keys"]],
        "has no layer in its config.json for": [key for key in left_over if _in_any_layer(key) in kinds],
    }
    if found := [f"{fault} {list_weights(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"model={name} {', and '.join(found)}. Download it again, or save the whole model.")


def hub_revision(name: str) -> str | None:
    """The commit that a hub model was just loaded from. A folder has none."""
    if Path(name).is_dir():
        return None
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else None


def _in_any_layer(key: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", key)


@without_bars()
def load_model(name: str, settings: InferenceSettings) -> tuple[Model, ChatFormat]:
    """Load a chat model and its chat format.

    Args:
        name: A folder, or a model on the hub.
        settings: The precision, and whether the model's own code may run.

    Returns:
        The model, which is not yet on its device, and its chat format.

    Raises:
        InputError: The model can't be read, lacks weights, or has no usable chat template.
    """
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
            use_kernels=False,  # each call of train() or eval() would fetch them from the hub
            **options,
        )
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Can't load model={name} ({reason(error)}). Give a chat model's name or folder."
        ) from error
    check_weights(name, model, loading)
    return model, chat


def prepare_model(model: Model, settings: InferenceSettings, adapter: Path | None = None) -> Model:
    """Move a model to its device, switch it to packed attention if it can be, and load any adapter."""
    model = model.to(find_device(settings.device))
    if model.device.type == "cuda":
        # cuDNN builds a plan for each shape, and a step has hundreds. Checkpointing runs attention again
        # in the backward pass, so this holds for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if obstacle := enable_packing(model):
        note(f"This model takes the plain path, which shares no prefixes, because {obstacle}.")
    if adapter is not None:
        model = load_adapters(model, adapter)
    return model.eval()


def add_lora(model: Model, settings: LoraSettings, seed: int) -> Model:
    """Wrap a model with a new LoRA, whose starting weights come from the seed."""
    layers = model.config.get_text_config().num_hidden_layers
    # The backward pass ends at the lowest LoRA, so the layers below it cost half as much.
    bare = "|".join(map(str, range(layers - math.ceil(settings.depth * layers))))
    left_out = [rf"[^0-9]*\.({bare})\..*"] * bool(bare)
    if model.config.get_text_config() is not model.config:
        # Text never reaches a vision or audio tower, and DDP refuses weights that get no gradient.
        decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
        left_out.append(rf"(?!{re.escape(decoder)}\.).*")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.targets or "all-linear",
        exclude_modules="|".join(left_out) or None,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets}: {error}") from error


def save_adapter(model: Model, folder: Path) -> None:
    """Save the model's adapters, without their frozen copies. Under FSDP, all ranks must call this."""
    # Left to itself, PEFT asks the hub whether the vocabulary was resized.
    names = adapter_names(model)
    with whole_weights(model):
        weights = dict(model.named_parameters())
        model.save_pretrained(
            str(folder), selected_adapters=names, save_embedding_layers=False, state_dict=weights
        )


@without_bars()
def save_weights(model: Model, folder: Path, chat: ChatFormat) -> None:
    """Save a model's adapters, or the whole of one that has none. Under FSDP, all ranks must call this."""
    if has_adapters(model):
        return save_adapter(model, folder)
    weights = {name: whole(value) for name, value in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)
    chat.tokenizer.save_pretrained(folder)
    return None


@without_bars()
def restore_weights(model: Model, folder: Path) -> None:
    """Put what `save_weights` wrote back into the model that it came from."""
    if has_adapters(model):
        check_adapter(folder)
        set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
    else:
        model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())


def find_device(name: str) -> torch.device:
    """The device that `policy.device` names."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"policy.device={name} is not available here. Try profile=cpu.") from error
