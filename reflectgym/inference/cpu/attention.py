"""Causal attention over a tree of tokens on a CPU, with no mask and no copy of a shared prefix.

The tokens lie depth first, so all that see a stretch of keys come right after it. Each stretch is one call
of torch's fused kernel, whose log-sum-exp says how much its result counts beside the other stretches'.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

BLOCK = 256  # keys in a stretch. In a longer one, the kernel spends more on scores that it then masks

Stretch = tuple[slice, slice]  # its keys, and the queries that see them


def suits_tree_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether `attend_in_tree` is exact for these tensors.

    The kernel needs dense heads on a CPU. In half precision, each merge of two results would round.
    """
    is_dense = all(x.stride(2) == 1 and x.shape[2] == query.shape[2] for x in (query, key, value))
    return query.is_cpu and query.dtype == torch.float32 and is_dense


def stretches(paths: Sequence[list[int]]) -> list[Stretch]:
    """Cut a tree's tokens into stretches. Each path lists where the tokens of one sequence lie."""
    last_reader = {token: path[-1] for path in sorted(paths) for token in path}
    found = []
    for last, branch in groupby(range(len(last_reader)), last_reader.__getitem__):
        tokens = list(branch)
        found += [(slice(at, min(at + BLOCK, tokens[-1] + 1)), slice(at, last + 1)) for at in tokens[::BLOCK]]
    return found


def attend_in_tree(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, tree: Sequence[Stretch]
) -> Tensor:
    """Attend each token to its ancestors. Each tensor, and the result, is [heads, tokens, head size]."""
    return _TreeAttention.apply(query, key, value, scale, tree)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any, tree: Any) -> Tensor:
        # Laid out by token, it is the very tensor that the next layer keeps for the backward pass.
        output = torch.zeros_like(query.transpose(0, 1), memory_format=torch.contiguous_format).transpose(
            0, 1
        )
        log_sums = query.new_full(query.shape[:2], -torch.inf)
        for keys, queries in tree:
            own, so_far, log_sum = _by_key_head(key, queries, query, output, log_sums)
            part, log_part = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                own, *_for_each_head(own, keys, key, value), is_causal=True, scale=scale
            )
            so_far.lerp_(part, (log_part - log_sum).sigmoid_()[..., None])
            torch.logaddexp(log_sum, log_part, out=log_sum)
        context.save_for_backward(query, key, value, output, log_sums)
        context.scale, context.tree = scale, tree
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *results = context.saved_tensors
        of_query, of_key, of_value = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
        for keys, queries in context.tree:
            of_own, of_output, own, *own_results = _by_key_head(
                key, queries, of_query, gradient, query, *results
            )
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                of_output,
                own,
                *_for_each_head(own, keys, key, value),
                *own_results,
                0.0,
                True,
                scale=context.scale,
            )
            of_own += parts[0]
            of_key[:, keys], of_value[:, keys] = parts[1].sum(1), parts[2].sum(1)
        return of_query, of_key, of_value, None, None


def _by_key_head(key: Tensor, queries: slice, *tensors: Tensor) -> list[Tensor]:
    """Views as [key heads, heads that share one, queries, ...]."""
    return [tensor[:, queries].unflatten(0, (len(key), -1)) for tensor in tensors]


def _for_each_head(grouped: Tensor, keys: slice, *tensors: Tensor) -> list[Tensor]:
    """Expand the keys to every head, or the kernel would divide its threads among the few key heads."""
    return [tensor[:, None, keys].expand(-1, grouped.shape[1], -1, -1) for tensor in tensors]
