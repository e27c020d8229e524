"""The gated block of a transformer layer on a CPU: `down_proj(act_fn(gate_proj(x)) * up_proj(x))`."""

import math
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import Tensor

from reflectgym.policies.products import Forward, lora_gradients, mergeable, merged, product, sampling_forward

GATED_BLOCKS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "GemmaMLP", "Gemma3MLP", "GraniteMLP"}
PIECE_ROWS = 512  # small pieces fit the holes in the heap, and large ones make a faster product


def gated_sampling_forward(block: Any) -> Forward:
    widen = sampling_forward(block.gate_proj, block.up_proj)

    def forward(inputs: Tensor) -> Tensor:
        gate, values = widen(inputs).chunk(2, -1)
        return block.down_proj(block.act_fn(gate).mul_(values))

    return forward


def gated_training_forward(block: Any) -> Forward:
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
