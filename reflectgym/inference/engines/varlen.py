"""Attention over sequences that lie end to end, with kernels that come with torch.

Continuous batching is fast only with flash attention, which transformers would fetch from the hub. Its other
kind masks one matrix of all queries by all keys.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from reflectgym.inference.adapters import Model
from reflectgym.inference.attention import attend_to_prefix

# Continuous batching builds no mask for a name that has "flash" in it.
IMPLEMENTATION = "reflectgym_flash"


def has_flash_kernel(holder: Model | Tensor) -> bool:
    """Whether the device and the precision of a model, or of a tensor, suit flash attention."""
    is_half, device = holder.dtype in (torch.bfloat16, torch.float16), holder.device
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, **options: Any) -> Any:
    scale, window = options.get("scaling"), options.get("sliding_window")
    if "cu_seq_lens_q" not in options:  # the library first runs one sequence, to learn the cache's shape
        return _attend(query[0], key[0], value[0], scale, window).transpose(0, 1)[None], None
    bounds = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    if has_flash_kernel(query):
        query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
        lengths = options["max_length_q"], options["max_length_k"]
        return _flash(query, key, value, bounds, lengths, scale, window)[None], None
    pieces = [
        _attend(query[0, :, slice(*own)], key[0, :, slice(*seen)], value[0, :, slice(*seen)], scale, window)
        for own, seen in zip(*(pairwise(ends.tolist()) for ends in bounds), strict=True)
        if own[0] < own[1]
    ]
    return torch.cat(pieces, 1).transpose(0, 1)[None], None


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float | None,
    window: int | None,
) -> Any:
    """Each tensor, and the result, is [tokens, heads, head size]. The pairs are of queries and of keys."""
    if longest[0] > 1 or window:
        reach = (window - 1 if window else -1, 0)
        return varlen_attn(
            query, key, value, *bounds, *longest, scale=scale, window_size=reach, enable_gqa=True
        )
    # In decoding, heads that share keys act as several queries of one head, so the cache is read once.
    copies = query.shape[1] // key.shape[1]
    grouped = query.unflatten(1, (-1, copies)).transpose(1, 2).flatten(0, 1)
    output: Any = varlen_attn(
        grouped, key, value, bounds[0] * copies, bounds[1], copies, longest[1], scale=scale
    )
    return output.unflatten(0, (-1, copies)).transpose(1, 2).flatten(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    queries, keys = query.shape[1], key.shape[1]
    if not window or keys <= window:
        return attend_to_prefix(query, key, value, scale)
    visible = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    visible = visible.triu(keys - queries - window + 1)
    return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


AttentionInterface.register(IMPLEMENTATION, _attention)
