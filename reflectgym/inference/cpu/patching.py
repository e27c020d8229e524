"""Putting the CPU kernels into one model for the length of a `with` block.

Only that model's `forward` attributes are replaced. Its weights and its classes are never written to.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft.tuners import lora
from torch import nn

from reflectgym.inference.adapters import Model
from reflectgym.inference.cpu.blocks import (
    GATED_BLOCKS,
    NORMS,
    ROTARY_BLOCKS,
    gated_sampling_forward,
    gated_training_forward,
    norm_forward,
    rotary_forward,
)
from reflectgym.inference.cpu.linear import sampling_forward, suits_onednn, training_forward

MAX_COPIED_PARAMETERS = 600_000_000  # each adapter's copy takes up to as much memory as the model


@contextmanager
def sampling_kernels(model: Model) -> Iterator[None]:
    """Use the kernels for weights that don't change. Each is merged once, and kept in oneDNN's layout."""
    linears = _fast_linears(model) if model.num_parameters() <= MAX_COPIED_PARAMETERS else set()
    with (
        _replaced(linears, sampling_forward),
        _replaced(_blocks(model, GATED_BLOCKS, linears), gated_sampling_forward),
        _replaced(_blocks(model, ROTARY_BLOCKS, linears), partial(rotary_forward, joined=True)),
        _replaced(_blocks(model, NORMS, linears), norm_forward),
    ):
        yield


@contextmanager
def training_kernels(model: Model) -> Iterator[None]:
    """Use the kernels that have gradients.

    Keep this open over the backward pass, where checkpointing runs the layers again.
    """
    linears = _fast_linears(model)
    with (
        _replaced(linears, training_forward),
        _replaced(_blocks(model, GATED_BLOCKS, linears), gated_training_forward),
        _replaced(_blocks(model, ROTARY_BLOCKS, linears), rotary_forward),
        _replaced(_blocks(model, NORMS, linears), norm_forward),
    ):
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


def _blocks(model: Model, names: set[str], linears: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the blocks with these class names whose projections are all among `linears`."""
    for block in model.modules() if linears else ():
        # A model's own code may use the same class name for other arithmetic.
        is_known = type(block).__name__ in names and type(block).__module__.startswith("transformers.")
        if is_known and all(child in linears for name, child in block.named_children() if "_proj" in name):
            yield block


def _fast_linears(model: Model) -> set[nn.Module]:
    return set(_linears(model)) if suits_onednn(model) else set()


def _linears(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, lora.LoraLayer):
            plain = type(child.base_layer) is nn.Linear and not (child.lora_variant or child.disable_adapters)
            yield from [child] if plain and not (child.merged or any(child.lora_bias.values())) else []
        else:
            yield from [child] if type(child) is nn.Linear else _linears(child)
