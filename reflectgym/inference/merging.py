"""A model's weights with its LoRA added in. The model itself is never written to, so nothing rounds."""

import copy
import re
from collections.abc import Iterator
from itertools import chain, groupby

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from reflectgym.inference.adapters import Model, adapter_names, has_adapters

_WRAPPERS = re.compile(r"(base_layer|_checkpoint_wrapped_module)\.")
_BEYOND_LORA = ("modules_to_save", "trainable_token_indices", "lora_bias", "layer_replication")


def base_of(model: Model) -> PreTrainedModel:
    """The transformers model inside any PEFT wrapper."""
    return model.get_base_model() if has_adapters(model) else model


def is_mergeable(model: Model) -> bool:
    """Whether any adapter does no more than add a product to some weights. DoRA, for one, does more."""
    configs = model.peft_config.values() if has_adapters(model) else ()
    return all(
        isinstance(config, LoraConfig) and not any(getattr(config, name) for name in _BEYOND_LORA)
        for config in configs
    ) and not any(layer.lora_variant for layer in model.modules() if isinstance(layer, LoraLayer))


def changes_tied_weights(model: Model) -> bool:
    """Whether a LoRA is on a weight that two layers share, such as the embeddings and the head."""
    base = base_of(model)
    tied = {name.rpartition(".")[0] for pair in base.all_tied_weights_keys.items() for name in pair}
    return any(isinstance(layer, LoraLayer) and path in tied for path, layer in base.named_modules())


def merged_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and buffer, by its name in a model with no adapter. The model has at most one."""
    base, adapters = base_of(model), adapter_names(model)
    assert len(adapters) <= 1
    loras = {
        (layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer
        for layer in base.modules()
        if isinstance(layer, LoraLayer) and not layer.disable_adapters and set(adapters) & layer.r.keys()
    }
    for path, module in base.named_modules(remove_duplicate=False):
        if ".lora_" in path:
            continue
        for name, tensor in chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        ):
            if lora := loras.get((module, name)):
                tensor = _rounded(tensor.float() + lora.get_delta_weight(*adapters), tensor.dtype)
            yield _WRAPPERS.sub("", f"{path}.{name}".lstrip(".")), tensor.detach()


def _rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round up or down by chance, the same way each time. Rounding to the nearest would undo a young LoRA."""
    if dtype != torch.bfloat16:
        return weight.to(dtype)
    generator = torch.Generator(weight.device).manual_seed(0)
    noise = torch.randint(1 << 16, weight.shape, generator=generator, device=weight.device, dtype=torch.int32)
    return (weight.view(torch.int32) + noise).bitwise_and_(-1 << 16).view(torch.float32).to(dtype)


def merged_copy(model: Model) -> PreTrainedModel:
    """A plain model to sample from. It shares every tensor that the LoRA leaves alone."""
    base = base_of(model)
    with torch.device("meta"):
        plain = type(base)(copy.deepcopy(base.config))
    for name, tensor in merged_tensors(model):
        path, _, own = name.rpartition(".")
        module = plain.get_submodule(path)
        setattr(module, own, tensor if own in module._buffers else nn.Parameter(tensor, requires_grad=False))
    return plain.eval()


def checkpoint_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The merged weights, a layer at a time, named and split as in the files that the model came from.

    transformers renames some as it loads them, and other libraries know only the files' names.
    """
    base = base_of(model)
    saved = {_WRAPPERS.sub("", name) for name in base.state_dict()} - base.all_tied_weights_keys.keys()
    tensors = ((name, tensor) for name, tensor in merged_tensors(model) if name in saved)
    for _, layer in groupby(tensors, lambda named: re.findall(r"\.\d+\.", named[0])[:1]):
        yield from revert_weight_conversion(base, dict(layer)).items()
