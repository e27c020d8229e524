"""A whole decoder layer for sampling on a CPU, where a pass has so few tokens that each call counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reflectgym.inference.cpu.linear import sampling_forward

# Each is an RMS norm and rotary attention, then an RMS norm and a gated MLP, each added to its input.
LAYERS = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def layer_forward(layer: Any) -> Callable[..., Tensor]:
    """Make a layer's forward pass for packed rows. Projections of the same input are one product."""
    plain, attention, mlp = layer.forward, layer.self_attn, layer.mlp
    project = sampling_forward(attention.q_proj, attention.k_proj, attention.v_proj)
    mix, narrow = sampling_forward(attention.o_proj), sampling_forward(mlp.down_proj)
    widen, size = sampling_forward(mlp.gate_proj, mlp.up_proj), attention.head_dim
    first_norm, second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
    norms_heads, activation = hasattr(attention, "q_norm"), mlp.act_fn.forward
    queries, keys = attention.q_proj.out_features // size, attention.k_proj.out_features // size

    def forward(hidden: Tensor, layout: Any = None, **named: Any) -> Tensor:
        if layout is None:
            return plain(hidden, **named)
        rows = hidden[0]
        heads = project(first_norm(rows)).view(len(rows), -1, size).transpose(0, 1)
        turning, value = heads[: queries + keys], heads[queries + keys :]
        if norms_heads:
            turning = torch.cat([attention.q_norm(turning[:queries]), attention.k_norm(turning[queries:])])
        turned = _rotated(turning, *named["position_embeddings"])
        attended = layout.attend(
            attention.layer_idx, turned[:queries], turned[queries:], value, attention.scaling
        )
        rows = mix(attended.transpose(0, 1).flatten(1)).add_(rows)
        gate, values = widen(second_norm(rows)).chunk(2, -1)
        return narrow(activation(gate).mul_(values)).add_(rows)[None]

    return forward


def _norm(norm: Any) -> Callable[[Tensor], Tensor]:
    """An RMS norm in half the operations. The sum of squares is n times the mean, which the weight undoes."""
    weight = norm.weight * len(norm.weight) ** 0.5
    floor = weight.new_tensor((len(weight) * norm.variance_epsilon) ** 0.5)
    return lambda rows: (rows * weight).div_(
        torch.linalg.vector_norm(rows, dim=1, keepdim=True).hypot_(floor)
    )


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding. It relies on the two halves of `sin` being equal."""
    result, half = heads * cos, heads.shape[-1] // 2
    (first, second), (new_first, new_second), sin = heads.chunk(2, -1), result.chunk(2, -1), sin[..., :half]
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return result
