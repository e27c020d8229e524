"""Putting the CPU kernels into one model for the length of a `with` block.

Only that model's `forward` attributes are replaced. Its weights and its classes are never written to.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import lora
from torch import nn

from reflectgym.inference.adapters import Model
from reflectgym.inference.cpu.layer import LAYERS, layer_forward
from reflectgym.inference.cpu.linear import sampling_forward, suits_onednn, training_forward

MAX_COPIED_PARAMETERS = 600_000_000  # each adapter's copy takes up to as much memory as the model


@contextmanager
def sampling_kernels(model: Model) -> Iterator[None]:
    """Use the kernels for weights that don't change. Each is laid out once for the whole block."""
    linears = _fast_linears(model) if model.num_parameters() <= MAX_COPIED_PARAMETERS else set()
    with _replaced(linears, sampling_forward), _replaced(_known_layers(model, linears), layer_forward):
        yield


@contextmanager
def training_kernels(model: Model) -> Iterator[None]:
    """Use the kernels that have gradients.

    Keep this open over the backward pass, where checkpointing runs the layers again.
    """
    with _replaced(_fast_linears(model), training_forward):
        yield


@contextmanager
def _replaced(layers: Iterable[nn.Module], make: Callable[[nn.Module], Callable[..., Any]]) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in layers}
    try:
        for layer in before:
            layer.forward = make(layer)
        yield
    finally:
        for layer, forward in before.items():
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward


def _known_layers(model: Model, linears: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the decoder layers of a known kind whose projections are all among `linears`."""
    for layer in model.modules() if linears else ():
        # A model's own code may use the same class name for other arithmetic.
        is_known = type(layer).__name__ in LAYERS and type(layer).__module__.startswith("transformers.")
        if is_known and all(
            part in linears for name, part in layer.named_modules() if name.endswith("_proj")
        ):
            yield layer


def _fast_linears(model: Model) -> set[nn.Module]:
    return set(_linears(model)) if suits_onednn(model) else set()


def _linears(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, lora.LoraLayer):
            plain = type(child.base_layer) is nn.Linear and not (child.lora_variant or child.disable_adapters)
            yield from [child] if plain and not (child.merged or any(child.lora_bias.values())) else []
        else:
            yield from [child] if type(child) is nn.Linear else _linears(child)
