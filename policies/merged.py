"""Faster linear layers for sampling on a CPU: each weight plus its LoRA, copied into oneDNN's layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

MAX_PARAMETERS = 600_000_000  # each adapter's copy takes up to as much memory as the model
TYPICAL_ROWS = 32


@contextmanager
def merged_linears(model: Any) -> Iterator[None]:
    """The model's own weights are never written to, so they stay the same bit for bit."""
    suits = (
        model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )
    layers = list(_linears(model)) if suits and model.num_parameters() <= MAX_PARAMETERS else []
    try:
        for layer in layers:
            layer.forward = _merged_forward(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linears(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if isinstance(child, lora.LoraLayer):
            plain = type(child.base_layer) is nn.Linear and not (child.lora_variant or child.disable_adapters)
            yield from [child] if plain and not child.merged else []
        else:
            yield from [child] if type(child) is nn.Linear else _linears(child)


def _merged_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    @cache
    def packed(*adapters: str) -> Tensor:
        weight = layer.weight.detach()
        for adapter in adapters:
            if adapter in layer.lora_A:
                weight = weight + layer.get_delta_weight(adapter).detach()
        return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)

    bias, adapted = layer.bias, isinstance(layer, lora.LoraLayer)

    def forward(inputs: Tensor) -> Tensor:
        weight = packed(*layer.active_adapters) if adapted else packed()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    return forward
