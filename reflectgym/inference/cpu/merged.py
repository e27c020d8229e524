"""Training's linear layers on a CPU. A LoRA is merged for each product, and still gets its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reflectgym.inference.cpu.linear import (
    Forward,
    Linear,
    active_adapters,
    joint_bias,
    lora_factors,
    product,
)


@dataclass(frozen=True)
class Stack:
    """Frozen linear layers that read the same inputs, as one product. Their outputs lie side by side."""

    layers: Sequence[Linear]
    loras: dict[int, tuple[Tensor, Tensor]]  # the two factors, by the layer's index

    @classmethod
    def of(cls, *layers: Linear) -> "Stack | None":
        """The stack with the layers' present adapters, or None where they can't be merged."""
        if not all(map(_is_mergeable, layers)):
            return None
        adapters = ((at, name) for at, layer in enumerate(layers) for name in active_adapters(layer))
        return cls(layers, {at: lora_factors(layers[at], name) for at, name in adapters})

    @property
    def factors(self) -> list[Tensor]:
        """What an autograd function must take as its inputs, in the order of `lora_gradients`."""
        return [factor for pair in self.loras.values() for factor in pair]

    def outputs(self, rows: Tensor) -> Tensor:
        """Compute the forward pass."""
        return product(rows, self._weight(), joint_bias(self.layers))

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """Compute the gradient of the inputs from that of the outputs."""
        return product(gradient, self._weight().T)

    def lora_gradients(self, gradient: Tensor, rows: Tensor) -> list[Tensor]:
        """Compute the gradients of `factors` from that of the outputs."""
        if not self.loras:
            return []
        parts = gradient.split(self._sizes, 1)
        downs = [down for down, _ in self.loras.values()]
        ranks = list(map(len, downs))
        # Thin products are slow, so all that read the rows are made as one.
        narrowed = product(rows, torch.cat(downs)).split(ranks, 1)
        of_narrowed = torch.cat([parts[at] @ up for at, (_, up) in self.loras.items()], 1)
        of_ups = [(own.T @ parts[at]).T for at, own in zip(self.loras, narrowed, strict=True)]
        return [one for pair in zip((of_narrowed.T @ rows).split(ranks), of_ups, strict=True) for one in pair]

    @property
    def _sizes(self) -> list[int]:
        return [len(layer.weight) for layer in self.layers]

    def _weight(self) -> Tensor:
        first = self.layers[0].weight
        if len(self.layers) == 1 and not self.loras:
            return first
        merged = first.new_empty(sum(self._sizes), first.shape[1])
        for at, part in enumerate(merged.split(self._sizes)):
            part.copy_(self.layers[at].weight)
            if at in self.loras:
                part.addmm_(*reversed(self.loras[at]))
        return merged


def training_forward(layer: Linear) -> Forward:
    """Make a forward pass that merges the layer's LoRA where it can."""
    plain = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        if (stack := Stack.of(layer)) is None:
            return plain(inputs)
        return _MergedLinear.apply(inputs, stack, *stack.factors)

    return forward


class _MergedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, stack: Stack, *_: Tensor) -> Tensor:
        context.stack = stack
        context.save_for_backward(inputs if stack.loras else None)
        return stack.outputs(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stack, (inputs,) = context.stack, context.saved_tensors
        of_inputs = stack.input_gradient(gradient) if context.needs_input_grad[0] else None
        if not stack.loras:
            return of_inputs, None
        return of_inputs, None, *stack.lora_gradients(gradient.flatten(0, -2), inputs.flatten(0, -2))


def _is_mergeable(layer: Linear) -> bool:
    if not (layer.training or torch.is_grad_enabled()):
        return False  # sampling runs within training, and its passes are too short to pay for a merge each
    adapters = active_adapters(layer)
    drops = layer.training and any(getattr(layer.lora_dropout[name], "p", 0) for name in adapters)
    is_trained = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    return not (drops or len(adapters) > 1 or is_trained)
