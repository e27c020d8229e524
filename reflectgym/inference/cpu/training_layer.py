"""A whole decoder layer for training on a CPU. It keeps less for its backward pass than autograd would.

Memory is slow there, so what is cheap to compute again is not kept, and buffers are written over.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from reflectgym.inference.cpu.layer import rotated
from reflectgym.inference.cpu.merged import Stack

BLOCK = 1 << 17  # values that go through several steps together, so that they stay in the processor's cache


def training_layer_forward(layer: Any) -> Callable[..., Tensor]:
    """Make a layer's forward pass for packed rows."""
    plain, attention, mlp = layer.forward, layer.self_attn, layer.mlp
    first_norm, second_norm, size = layer.input_layernorm, layer.post_attention_layernorm, attention.head_dim
    queries, keys = attention.q_proj.out_features // size, attention.k_proj.out_features // size

    def forward(hidden: Tensor, layout: Any = None, **named: Any) -> Tensor:
        project = Stack.of(attention.q_proj, attention.k_proj, attention.v_proj)
        widen, narrow = Stack.of(mlp.gate_proj, mlp.up_proj), Stack.of(mlp.down_proj)
        trains_norms = first_norm.weight.requires_grad or second_norm.weight.requires_grad
        if not (layout and project and widen and narrow) or trains_norms or mlp.config.hidden_act != "silu":
            return plain(hidden, layout=layout, **named)
        rows = hidden[0]
        heads = _NormedLinear.apply(rows, first_norm, project, *project.factors).view(len(rows), -1, size)
        query, key, value = heads.split([queries, keys, keys], 1)
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        turned = (_Rotary.apply(one.transpose(0, 1), *named["position_embeddings"]) for one in (query, key))
        # A view of the values would keep all the heads until the backward pass.
        attended = layout.attend(
            attention.layer_idx, *turned, value.contiguous().transpose(0, 1), attention.scaling
        )
        rows = attention.o_proj(attended.transpose(0, 1).flatten(1)).add_(rows)
        return _GatedMlp.apply(rows, second_norm, widen, narrow, *widen.factors, *narrow.factors)[None]

    return forward


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return rotated(heads, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = context.saved_tensors
        return rotated(gradient, cos, -sin), None, None


class _NormedLinear(torch.autograd.Function):
    """An RMS norm, and the linear layers that read it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, norm: Any, stack: Stack, *_: Tensor) -> Tensor:
        context.parts = norm, stack
        context.save_for_backward(rows)
        return stack.outputs((rows * _scale(rows, norm)).mul_(norm.weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_rows, of_factors = _normed_gradients(context, gradient, *context.saved_tensors, *context.parts)
        return of_rows, None, None, *of_factors


class _GatedMlp(torch.autograd.Function):
    """An RMS norm and a gated MLP, added to their input."""

    @staticmethod
    def forward(context: Any, rows: Tensor, norm: Any, widen: Stack, narrow: Stack, *_: Tensor) -> Tensor:
        wide = widen.outputs((rows * _scale(rows, norm)).mul_(norm.weight))
        context.parts = norm, widen, narrow
        context.save_for_backward(rows, wide)
        gated = wide.new_empty(len(wide), wide.shape[1] // 2)
        for own, gate, values in _in_blocks(gated, *wide.chunk(2, 1)):
            torch.mul(silu(gate), values, out=own)
        return narrow.outputs(gated).add_(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, wide), (norm, widen, narrow) = context.saved_tensors, context.parts
        # The loop turns this gradient into the gated values themselves, and `wide` into its own gradient.
        gated = narrow.input_gradient(gradient)
        for own, gate, values in _in_blocks(gated, *wide.chunk(2, 1)):
            opened, of_opened = silu(gate), own * values
            torch.ops.aten.silu_backward.grad_input(of_opened, gate, grad_input=gate)
            torch.mul(own, opened, out=of_opened)
            torch.mul(opened, values, out=own)
            values.copy_(of_opened)
        of_narrow = narrow.lora_gradients(gradient, gated)
        of_rows, of_widen = _normed_gradients(context, wide, rows, norm, widen)
        return None if of_rows is None else of_rows.add_(gradient), None, None, None, *of_widen, *of_narrow


def _in_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(one.split(max(1, BLOCK // tensors[0].shape[1])) for one in tensors), strict=True)


def _scale(rows: Tensor, norm: Any) -> Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return lengths.square_().div_(rows.shape[1]).add_(norm.variance_epsilon).rsqrt_()


def _normed_gradients(
    context: Any, gradient: Tensor, rows: Tensor, norm: Any, stack: Stack
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradients of the rows and of the stack's factors."""
    scale = _scale(rows, norm)
    unit = rows * scale
    of_factors = stack.lora_gradients(gradient, unit * norm.weight)
    if not context.needs_input_grad[0]:
        return None, of_factors
    of_unit = stack.input_gradient(gradient).mul_(norm.weight)
    along = torch.linalg.vecdot(of_unit, unit).div_(rows.shape[1])
    return of_unit.addcmul_(unit, along[:, None], value=-1).mul_(scale), of_factors
