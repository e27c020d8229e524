"""Norms and rotary attention on a CPU, with few short-lived tensors.

Each such tensor costs a pass over memory. In training it also leaves a hole in glibc's heap, which no aligned
block of the same size fits, and a layer's holes can outweigh all that it keeps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reflectgym.policies.products import Forward, sampling_forward

# Each is `weight * x / sqrt(mean(x²) + variance_epsilon)`.
NORMS = {"LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "GraniteRMSNorm", "GraniteMoeHybridRMSNorm"}
# Each projects, may norm its heads, and rotates the two halves of every query and key.
ROTARY_BLOCKS = {"LlamaAttention", "Qwen2Attention", "Qwen3Attention", "GemmaAttention", "GraniteAttention"}


def norm_forward(norm: Any) -> Forward:
    def forward(inputs: Tensor) -> Tensor:
        weight, epsilon = norm.weight, norm.variance_epsilon
        if inputs.requires_grad and not weight.requires_grad:
            return _FrozenNorm.apply(inputs, weight, epsilon)
        return torch.rms_norm(inputs, weight.shape, weight, epsilon)

    return forward


def rotary_forward(block: Any, joined: bool = False) -> Callable[..., tuple[Tensor, None]]:
    """`joined` projects queries, keys and values in one product, from a copy of their weights."""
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
    """The two halves of `sin` are alike."""
    result, half = heads * cos, heads.shape[-1] // 2
    (first, second), (new_first, new_second), sin = heads.chunk(2, -1), result.chunk(2, -1), sin[..., :half]
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return result
