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
# Each is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and nothing more.
GATED_BLOCKS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma3MLP", "GraniteMLP"}

Forward = Callable[[Tensor], Tensor]


@contextmanager
def sampling_linears(model: Any) -> Iterator[None]:
    """For weights that stand still: each is merged once, and kept in oneDNN's own layout."""
    copies = model.num_parameters() <= MAX_COPIED_PARAMETERS
    with _replaced(_fast_linears(model) if copies else [], _sampling_forward):
        yield


@contextmanager
def training_linears(model: Any) -> Iterator[None]:
    """Keep this open over the backward pass, where checkpointing runs the layers again."""
    linears = _fast_linears(model)
    gated = [m for m in model.modules() if type(m).__name__ in GATED_BLOCKS and m.down_proj in linears]
    with _replaced(linears, _training_forward), _replaced(gated, _gated_forward):
        yield


@contextmanager
def _replaced(layers: list[Any], make: Callable[[Any], Forward]) -> Iterator[None]:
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


def _fast_linears(model: Any) -> list[Any]:
    return list(_linears(model)) if suits_onednn(model) else []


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
        weights = _mergeable(layer)
        return _MergedLinear.apply(inputs, *weights) if weights else plain(inputs)

    return forward


def _gated_forward(block: Any) -> Forward:
    plain = block.forward

    def forward(inputs: Tensor) -> Tensor:
        if weights := _mergeable(block.down_proj):
            return _GatedLinear.apply(block.act_fn, block.gate_proj(inputs), block.up_proj(inputs), *weights)
        return plain(inputs)

    return forward


def _mergeable(layer: Any) -> tuple[Any, ...]:
    """The layer's weight, its bias and its LoRA's two factors, or nothing where they can't be merged."""
    weight, bias, adapters = layer.weight, layer.bias, _active(layer)
    drops = layer.training and any(getattr(layer.lora_dropout[name], "p", 0) for name in adapters)
    if drops or len(adapters) > 1 or weight.requires_grad or (bias is not None and bias.requires_grad):
        return ()
    if not adapters:
        return weight, bias, None, None
    (name,) = adapters
    return weight, bias, layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


class _MergedLinear(torch.autograd.Function):
    """`inputs @ (weight + up @ down).T + bias`, with no gradient for `weight` and `bias`."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Any, down: Any, up: Any) -> Tensor:
        context.weight = weight
        context.save_for_backward(None if down is None else inputs, down, up)
        return product(inputs, _merged(weight, down, up), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, up = context.saved_tensors
        is_needed = context.needs_input_grad[0]
        of_inputs = product(gradient, _merged(context.weight, down, up).T) if is_needed else None
        return of_inputs, None, None, *_lora_gradients(gradient, inputs, down, up)


class _GatedLinear(torch.autograd.Function):
    """`_MergedLinear` of `activation(gate) * values`. Not keeping that saves a third of a layer's memory."""

    @staticmethod
    def forward(context: Any, activation: Forward, gate: Tensor, values: Tensor, *weights: Any) -> Tensor:
        weight, bias, down, up = weights
        context.activation, context.weight = activation, weight
        context.save_for_backward(gate, values, down, up)
        return product(activation(gate) * values, _merged(weight, down, up), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, values, down, up = context.saved_tensors
        opened, through_activation, *_ = torch.func.vjp(context.activation, gate)
        of_lora = _lora_gradients(gradient, opened * values, down, up)
        of_inputs = product(gradient, _merged(context.weight, down, up).T)
        return None, *through_activation(of_inputs * values), of_inputs.mul_(opened), None, None, *of_lora


def _merged(weight: Tensor, down: Any, up: Any) -> Tensor:
    return weight if down is None else weight.addmm(up, down)


def _lora_gradients(gradient: Tensor, inputs: Tensor, down: Any, up: Any) -> tuple[Tensor | None, ...]:
    if down is None:
        return None, None
    rows, gradients = inputs.flatten(0, -2), gradient.flatten(0, -2)
    return product(gradients, up.T).T @ rows, gradients.T @ product(rows, down)
