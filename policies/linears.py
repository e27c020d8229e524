"""Faster linear layers on a CPU: each weight plus its LoRA, in one product.

The model's weights are never written to.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

MAX_COPIED_PARAMETERS = 600_000_000  # each adapter's copy takes up to as much memory as the model
TYPICAL_ROWS = 32
LEAST_PACKED_SIZE = 100_000  # for a smaller weight, calling oneDNN costs more than the product
# Torch's own product is MKL's. That is the faster on Intel's processors, and half as fast as oneDNN on AMD's.
MKL_LEADS = torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")

Forward = Callable[[Tensor], Tensor]


@contextmanager
def sampling_linears(model: Any) -> Iterator[None]:
    """For weights that stand still: each is merged once, and kept in oneDNN's own layout."""
    copies = model.num_parameters() <= MAX_COPIED_PARAMETERS
    with _replaced(model, _sampling_forward if copies else lambda layer: layer.forward):
        yield


@contextmanager
def training_linears(model: Any) -> Iterator[None]:
    """Keep this open over the backward pass, where checkpointing runs the layers again."""
    with _replaced(model, _training_forward):
        yield


@contextmanager
def _replaced(model: Any, make: Callable[[Any], Forward]) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in (_linears(model) if suits_onednn(model) else ())}
    try:
        for layer in before:
            layer.forward = make(layer)
        yield
    finally:
        for layer, forward in before.items():
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward


def _linears(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if isinstance(child, lora.LoraLayer):
            plain = type(child.base_layer) is nn.Linear and not (child.lora_variant or child.disable_adapters)
            yield from [child] if plain and not (child.merged or any(child.lora_bias.values())) else []
        else:
            yield from [child] if type(child) is nn.Linear else _linears(child)


def _active(layer: Any) -> list[str]:
    return [name for name in getattr(layer, "active_adapters", ()) if name in layer.lora_A]


def suits_onednn(holder: Any) -> bool:
    """`holder` is a tensor or a model."""
    return (
        holder.device.type == "cpu" and holder.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`."""
    if MKL_LEADS and not weight.is_mkldnn:
        return nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _sampling_forward(layer: Any) -> Forward:
    bias, is_small = layer.bias, layer.weight.numel() < LEAST_PACKED_SIZE
    multiply = nn.functional.linear if is_small else product

    @cache
    def merged(*adapters: str) -> Tensor:
        weight = sum((layer.get_delta_weight(name) for name in adapters), layer.weight).detach()
        return weight if is_small else torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)

    return lambda inputs: multiply(inputs, merged(*_active(layer)), bias)


def _training_forward(layer: Any) -> Forward:
    plain = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        weight, bias, adapters = layer.weight, layer.bias, _active(layer)
        drops = layer.training and any(getattr(layer.lora_dropout[name], "p", 0) for name in adapters)
        if drops or len(adapters) > 1 or weight.requires_grad or (bias is not None and bias.requires_grad):
            return plain(inputs)
        if not adapters:
            return _MergedLinear.apply(inputs, weight, bias, None, None)
        (name,) = adapters
        down, up = layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]
        return _MergedLinear.apply(inputs, weight, bias, down, up)

    return forward


class _MergedLinear(torch.autograd.Function):
    """`inputs @ (weight + up @ down).T + bias`, with no gradient for `weight` and `bias`."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any
    ) -> Tensor:
        context.weight = weight
        context.save_for_backward(*(() if down is None else (inputs, down, up)))
        return product(inputs, weight if down is None else weight.addmm(up, down), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, of_down, of_up = context.weight, None, None
        if saved := context.saved_tensors:
            inputs, down, up = saved
            rows, gradients = inputs.flatten(0, -2), gradient.flatten(0, -2)
            of_down, of_up = product(gradients, up.T).T @ rows, gradients.T @ product(rows, down)
            weight = weight.addmm(up, down)
        of_inputs = product(gradient, weight.T) if context.needs_input_grad[0] else None
        return of_inputs, None, None, of_down, of_up
