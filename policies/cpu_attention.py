"""Causal attention on a CPU, in blocks of queries that read no key beyond their own last one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reflectgym.policies.linears import product

BLOCK = 192  # queries
LEAST_QUERY_SIZE = 48 * 576  # tokens times width. Below this, torch's own kernel is the faster

_FUTURE = torch.full((BLOCK, BLOCK), -torch.inf).triu(1)

_Index = tuple[slice | int, slice]


class BlockAttention(torch.autograd.Function):
    """Each tensor is [heads, tokens, head size], and the queries are the last tokens of the keys."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = key.contiguous(), value.contiguous()
        context.save_for_backward(query, key, value)
        context.scale = scale
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for queries, keys in _blocks(query, key):
            output[queries] = product(_weights(query[queries] * scale, key[keys]), value[keys].T)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = context.saved_tensors
        of_query, of_key, of_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for queries, keys in _blocks(query, key):
            scaled, of_output = query[queries] * context.scale, gradient[queries].contiguous()
            weights = _weights(scaled, key[keys])
            of_scores = torch._softmax_backward_data(
                product(of_output, value[keys]), weights, -1, weights.dtype
            )
            of_query[queries] = product(of_scores, key[keys].T)
            of_value[keys] += _summed_over_queries(weights, of_output)
            of_key[keys] += _summed_over_queries(of_scores, scaled)
        return of_query.mul_(context.scale), of_key, of_value, None


def _blocks(query: Tensor, key: Tensor) -> Iterator[tuple[_Index, _Index]]:
    """A block's queries, from all the heads that share a key head, and the keys that they may see."""
    (heads, count, _), (key_heads, length, _) = query.shape, key.shape
    sharing = heads // key_heads
    for head in range(key_heads):
        for start in range(0, count, BLOCK):
            end = min(count, start + BLOCK)
            queries = slice(head * sharing, (head + 1) * sharing), slice(start, end)
            yield queries, (head, slice(length - count + end))


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    scores, count = product(queries, keys), queries.shape[1]
    scores[:, :, -count:] += _FUTURE[:count, :count]
    return scores.softmax(-1)


def _summed_over_queries(by_key: Tensor, vectors: Tensor) -> Tensor:
    return product(vectors.flatten(0, 1).T, by_key.flatten(0, 1).T).T
