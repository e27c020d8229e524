"""Loading, switching and copying the LoRA adapters of one base model."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from transformers import PreTrainedModel

from reflectgym.errors import InputError, list_weights
from reflectgym.inference.ranks import whole_weights
from reflectgym.inference.tokens import DEFAULT_ADAPTER
from reflectgym.io.hub import reason

Model: TypeAlias = PreTrainedModel | PeftModel
"""A causal language model, with or without adapters."""

REFERENCE = "ref_"  # starts the name of an adapter's frozen copy


def adapter_names(model: Model) -> list[str]:
    """The names of the model's adapters, without their frozen copies."""
    return [name for name in getattr(model, "peft_config", ()) if not name.startswith(REFERENCE)]


def has_adapters(model: Model) -> bool:
    """Whether the model has a LoRA."""
    return isinstance(model, PeftModel)


def switch_adapter(model: Model, name: str) -> None:
    """Make one adapter active. PEFT's `set_adapter` would also freeze the others."""
    model = getattr(model, "module", model)
    if name not in getattr(model, "peft_config", [DEFAULT_ADAPTER]):
        raise InputError(
            f"The model has no {name} adapter, only: {', '.join(adapter_names(model)) or 'none'}."
        )
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer._active_adapter = [name]


@contextmanager
def sampling(model: Model) -> Iterator[None]:
    """Hold a model ready to be sampled from: whole, with no dropout and no gradient."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), whole_weights(model):
            yield
    finally:
        model.train(was_training)


def load_adapters(model: Model, folder: Path, names: Iterable[str] = (DEFAULT_ADAPTER,)) -> Model:
    """Load saved adapters onto a model.

    Args:
        model: The base model, which may have other adapters already.
        folder: Where the adapters were saved.
        names: The adapters to load.

    Returns:
        The model with the adapters, in evaluation mode.

    Raises:
        InputError: An adapter is missing, is damaged, or is for another model.
    """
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


def _add_adapter(model: Model, path: Path, name: str) -> None:
    """Load one more adapter. PEFT's own check confuses it with any adapter whose name contains its name."""
    loading = model.load_adapter(str(path), name, strict_adapter_check="ignore")
    missing = [key for key in loading.missing_keys if name in key.split(".")]
    if faulty := [*missing, *loading.unexpected_keys]:
        raise ValueError(" ".join(faulty))


def adapter_folder(folder: Path, name: str) -> Path:
    """Where PEFT saves an adapter: the default one in the folder, and each other in a subfolder."""
    return folder if name == DEFAULT_ADAPTER else folder / name


def copy_adapter(source: Path, folder: Path, name: str) -> None:
    """Copy a saved adapter into a folder of adapters, under a name."""
    adapter_folder(folder, name).mkdir(parents=True, exist_ok=True)
    for file in source.glob("adapter_*"):
        shutil.copy(file, adapter_folder(folder, name))


def check_adapter(path: Path) -> None:
    """Raise an `InputError` unless the folder holds an adapter."""
    if not (path / "adapter_model.safetensors").is_file():
        raise InputError(f"{path} holds no adapter. Did the run finish, or reach that checkpoint?")


def add_references(model: Model) -> None:
    """Add a frozen copy of each adapter as it is now, for the KL term."""
    for name in adapter_names(model):
        model.add_adapter(REFERENCE + name, model.peft_config[name])
        with whole_weights(model), torch.no_grad():
            weights = dict(model.named_parameters())
            for key, weight in weights.items():
                if (original := key.replace(f".{REFERENCE}{name}", f".{name}")) != key:
                    weight.copy_(weights[original])


def unfreeze(model: Model) -> None:
    """Make the adapters trainable and freeze the rest. In a model with none, every weight is trained."""
    model.requires_grad_(not has_adapters(model))
    if has_adapters(model):
        model.set_requires_grad(adapter_names(model))


def merge_adapter(model: Model) -> PreTrainedModel:
    """Add a model's adapter into its weights, and take the adapter off."""
    base = model.get_base_model()
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    if isinstance(embeddings, BaseTunerLayer) and head.weight is embeddings.weight:
        # The LoRA changed only the input side. Merging it into shared weights would change the head too.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload(safe_merge=True)


def is_whole_model(folder: Path) -> bool:
    """Whether saved weights are a model, and not an adapter."""
    return (folder / "config.json").is_file()
