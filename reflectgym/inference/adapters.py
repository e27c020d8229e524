"""Several LoRA adapters on one base model."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError

from reflectgym.errors import InputError, list_weights
from reflectgym.inference.ranks import whole_weights
from reflectgym.inference.tokens import DEFAULT_ADAPTER
from reflectgym.io.hub import reason

REFERENCE = "ref_"


def adapter_names(model: Any) -> list[str]:
    return [name for name in getattr(model, "peft_config", ()) if not name.startswith(REFERENCE)]


def switch_adapter(model: Any, name: str) -> None:
    """PEFT's own `set_adapter` would also freeze the others, and so drop their gradients."""
    model = getattr(model, "module", model)
    if name not in getattr(model, "peft_config", [DEFAULT_ADAPTER]):
        raise InputError(
            f"The model has no {name} adapter, only: {', '.join(adapter_names(model)) or 'none'}."
        )
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer._active_adapter = [name]


def load_adapters(model: Any, folder: Path, names: Iterable[str] = (DEFAULT_ADAPTER,)) -> Any:
    for name in names:
        path = adapter_folder(folder, name)
        check_adapter(path)
        try:
            if isinstance(model, PeftModel):
                _add_adapter(model, path, name)
            else:
                model = PeftModel.from_pretrained(model, str(path), name, strict_adapter_check="error")
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            keys = re.findall(r"base_model\.[\w.]+\w", str(error))
            why = f"these are missing, or don't fit: {list_weights(keys)}" if keys else reason(error)
            raise InputError(
                f"{path} is damaged, or is for another model ({why}). "
                "model= must be the one that the run trained."
            ) from error
    return model.eval()


def _add_adapter(model: Any, path: Path, name: str) -> None:
    """PEFT's own check would miss the weights of every adapter whose name holds this one's."""
    loading = model.load_adapter(str(path), name, strict_adapter_check="ignore")
    missing = [key for key in loading.missing_keys if name in key.split(".")]
    if faulty := [*missing, *loading.unexpected_keys]:
        raise ValueError(" ".join(faulty))


def adapter_folder(folder: Path, name: str) -> Path:
    """As PEFT lays them out: the default adapter in the folder, and each other in a subfolder."""
    return folder if name == DEFAULT_ADAPTER else folder / name


def copy_adapter(source: Path, folder: Path, name: str) -> None:
    adapter_folder(folder, name).mkdir(parents=True, exist_ok=True)
    for file in source.glob("adapter_*"):
        shutil.copy(file, adapter_folder(folder, name))


def check_adapter(path: Path) -> None:
    if not (path / "adapter_model.safetensors").is_file():
        raise InputError(f"{path} holds no adapter. Did the run finish, or reach that checkpoint?")


def add_references(model: Any) -> None:
    """A frozen copy of each adapter as it is now, for a KL term."""
    for name in adapter_names(model):
        model.add_adapter(REFERENCE + name, model.peft_config[name])
        with whole_weights(model), torch.no_grad():
            weights = dict(model.named_parameters())
            for key, weight in weights.items():
                if (original := key.replace(f".{REFERENCE}{name}", f".{name}")) != key:
                    weight.copy_(weights[original])


def unfreeze_adapters(model: Any) -> None:
    model.requires_grad_(False)
    model.set_requires_grad(adapter_names(model))
