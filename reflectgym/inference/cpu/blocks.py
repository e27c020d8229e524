"""The blocks of a transformer layer on a CPU: its norms, its rotary attention and its gated MLP."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import Tensor

from reflectgym.inference.cpu.linear import (
    Forward,
    lora_gradients,
    mergeable,
    merged,
    product,
    sampling_forward,
)

# Each is `weight * x / sqrt(mean(x²) + variance_epsilon)`.
NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "GraniteRMSNorm", "GraniteMoeHybridRMSNorm"}
# Each projects, may norm its heads, and rotates the two halves of every query and key.
ROTARY_BLOCKS = {"LlamaAttention", "Qwen2Attention", "Qwen3Attention", "GemmaAttention", "GraniteAttention"}
# Each is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`.
GATED_BLOCKS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma3MLP", "GraniteMLP"}

PIECE_ROWS = 512  # small pieces fit the holes in the heap, and large ones make a faster product


def norm_forward(norm: Any) -> Forward:
    """Make an RMS norm's forward pass, which keeps less for the backward pass if its weight is frozen."""

    def forward(inputs: Tensor) -> Tensor:
        weight, epsilon = norm.weight, norm.variance_epsilon
        if inputs.requires_grad and not weight.requires_grad:
            return _FrozenNorm.apply(inputs, weight, epsilon)
        return torch.rms_norm(inputs, weight.shape, weight, epsilon)

    return forward


def rotary_forward(block: Any, joined: bool = False) -> Callable[..., tuple[Tensor, None]]:
    """Make an attention block's forward pass for packed rows.

    With `joined`, it projects queries, keys and values in one product, from a copy of their weights.
    """
    plain, layers = block.forward, (block.q_proj, block.k_proj, block.v_proj)
    norms = [getattr(block, name, None) for name in ("q_norm", "k_norm")]
    project, widths = sampling_forward(*layers) if joined else None, [layer.out_features for layer in layers]

    def forward(*arguments: Any, layout: Any = None, **named: Any) -> tuple[Tensor, None]:
        if layout is None:
            return plain(*arguments, **named)
        inputs, (cos, sin) = named["hidden_states"], named["position_embeddings"]
        projected = project(inputs).split(widths, -1) if project else [layer(inputs) for layer in layers]
        *turning, value = (x.view(inputs.shape[1], -1, block.head_dim) for x in projected)
        rotate = _Rotation.apply if torch.is_grad_enabled() else _rotated
        query, key = (
            rotate((norm(heads) if norm else heads).transpose(0, 1), cos, sin)
            for norm, heads in zip(norms, turning, strict=True)
        )
        output = layout.attend(block.layer_idx, query, key, value.transpose(0, 1), block.scaling)
        return block.o_proj(output.transpose(0, 1).reshape(*inputs.shape[:2], -1)), None

    return forward


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        scale = squares.div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        context.weight = weight
        context.save_for_backward(inputs, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scale = context.saved_tensors
        weighted = gradient * context.weight
        along = (weighted * inputs).mean(-1, keepdim=True) * scale.square()
        return weighted.addcmul_(inputs, along, value=-1).mul_(scale), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.angles = cos, sin
        return _rotated(heads, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = context.angles
        return _rotated(gradient, cos, -sin), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding. It relies on the two halves of `sin` being equal."""
    result, half = heads * cos, heads.shape[-1] // 2
    (first, second), (new_first, new_second), sin = heads.chunk(2, -1), result.chunk(2, -1), sin[..., :half]
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return result


def gated_sampling_forward(block: Any) -> Forward:
    """Make a gated MLP's forward pass, with one product for the gate and the values."""
    widen = sampling_forward(block.gate_proj, block.up_proj)

    def forward(inputs: Tensor) -> Tensor:
        gate, values = widen(inputs).chunk(2, -1)
        return block.down_proj(block.act_fn(gate).mul_(values))

    return forward


def gated_training_forward(block: Any) -> Forward:
    """Make a gated MLP's forward pass, which keeps less for the backward pass."""
    plain, layers = block.forward, (block.gate_proj, block.up_proj, block.down_proj)

    def forward(inputs: Tensor) -> Tensor:
        weights = [mergeable(layer) for layer in layers]
        return _GatedBlock.apply(block.act_fn, inputs, *chain(*weights)) if all(weights) else plain(inputs)

    return forward


class _GatedBlock(torch.autograd.Function):
    """Three merged layers, a piece of the tokens at a time. It keeps two of their four wide tensors."""

    @staticmethod
    def forward(context: Any, activation: Forward, inputs: Tensor, *weights: Any) -> Tensor:
        context.activation, context.layers = activation, [weights[:4], weights[4:8], weights[8:]]
        to_gate, to_values, to_output = ((merged(w, down, up), bias) for w, bias, down, up in context.layers)
        kept, outputs = [], []
        for rows in _pieces(inputs):
            gate, values = product(rows, *to_gate), product(rows, *to_values)
            outputs.append(product(activation(gate) * values, *to_output))
            kept += [gate, values]
        context.save_for_backward(inputs, *kept)
        return torch.cat(outputs, -2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *kept = context.saved_tensors
        from_gate, from_values, from_output = (merged(w, down, up).T for w, _, down, up in context.layers)
        gate_lora, values_lora, output_lora = (layer[2:] for layer in context.layers)
        pieces = zip(_pieces(inputs), _pieces(gradient), kept[::2], kept[1::2], strict=True)
        of_inputs, of_weights = [], []
        for rows, of_output, gate, values in pieces:
            opened, through_activation, *_ = torch.func.vjp(context.activation, gate)
            of_hidden = product(of_output, from_output)
            (of_gate,), of_values = through_activation(of_hidden * values), of_hidden.mul_(opened)
            of_inputs.append(product(of_gate, from_gate).add_(product(of_values, from_values)))
            of_weights.append(
                [
                    *(None, None, *lora_gradients(of_gate, rows, *gate_lora)),
                    *(None, None, *lora_gradients(of_values, rows, *values_lora)),
                    *(None, None, *lora_gradients(of_output, opened * values, *output_lora)),
                ]
            )
        summed = (None if parts[0] is None else reduce(add, parts) for parts in zip(*of_weights, strict=True))
        return None, torch.cat(of_inputs, -2), *summed


def _pieces(tokens: Tensor) -> tuple[Tensor, ...]:
    return tokens.chunk(math.ceil(tokens.shape[-2] / PIECE_ROWS), -2)
