"""Linear layers with a LoRA on a CPU, in fewer and faster products than PEFT's."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from peft.tuners import lora
from torch import Tensor, nn

from reflectgym.inference.adapters import Model
from reflectgym.inference.cpu.halves import halves_product, packed_halves

TYPICAL_ROWS = 32  # the batch size that oneDNN lays a weight out for
LEAST_PACKED_SIZE = 100_000  # for a smaller weight, calling oneDNN costs more than the product
# Torch multiplies with MKL. That is faster than oneDNN, except on AMD, where only oneDNN uses AVX-512.
_CPU = torch.cpu.get_capabilities()
MKL_LEADS = torch.backends.mkl.is_available() and (
    "Intel" in _CPU.get("cpu_name", "") or not _CPU.get("avx512_f")
)

Forward = Callable[[Tensor], Tensor]
Linear: TypeAlias = nn.Linear | lora.Linear


def suits_onednn(holder: Tensor | Model) -> bool:
    """Whether oneDNN can multiply with this tensor, or with this model's weights."""
    return (
        holder.device.type == "cpu" and holder.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias` with the faster library."""
    if MKL_LEADS and not weight.is_mkldnn:
        return nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def sampling_forward(*layers: Linear) -> Forward:
    """Make one forward pass of layers that read the same inputs. Their outputs lie side by side."""
    is_small = sum(layer.weight.numel() for layer in layers) < LEAST_PACKED_SIZE
    bias = None
    if any(layer.bias is not None for layer in layers):
        bias = torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])

    @cache
    def prepared(*adapters: tuple[str, ...]) -> Forward:
        loras = [
            [_factors(layer, name) for name in names] for layer, names in zip(layers, adapters, strict=True)
        ]
        packed = None if is_small else packed_halves([getattr(x, "base_layer", x) for x in layers])
        if packed is not None:
            return _beside_halves(packed, bias, layers, loras)
        weight = torch.cat([layer.weight for layer in layers])
        for part, own in zip(weight.split([len(layer.weight) for layer in layers]), loras, strict=True):
            for down, up in own:
                part.addmm_(up, down)
        if is_small:
            return partial(nn.functional.linear, weight=weight, bias=bias)
        return partial(
            product, weight=torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias=bias
        )

    return lambda inputs: prepared(*map(_active, layers))(inputs)


def _beside_halves(
    packed: Any, bias: Tensor | None, layers: Sequence[Linear], loras: Sequence[list[tuple[Tensor, Tensor]]]
) -> Forward:
    """A merged weight would round in 16 bits, so the layers' LoRAs are two thin products beside it."""
    downs = [down for own in loras for down, _ in own]
    ups = (
        torch.cat([layer.weight[:, :0], *(up for _, up in own)], 1)
        for layer, own in zip(layers, loras, strict=True)
    )
    down, up = torch.cat(downs).T.contiguous() if downs else None, torch.block_diag(*ups).T.contiguous()

    def forward(inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = halves_product(rows, packed)
        if down is not None:
            outputs.addmm_(rows @ down, up)
        if bias is not None:
            outputs += bias
        return outputs if rows is inputs else outputs.unflatten(0, inputs.shape[:-1])

    return forward


def training_forward(layer: Linear) -> Forward:
    """Make a forward pass that merges the layer's LoRA where it can, and still gives it a gradient."""
    plain = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        weights = _mergeable(layer)
        return _MergedLinear.apply(inputs, *weights) if weights else plain(inputs)

    return forward


def _mergeable(layer: Linear) -> tuple[Any, ...]:
    """The layer's weight, its bias and its LoRA's two factors, or nothing where they can't be merged."""
    if not (layer.training or torch.is_grad_enabled()):
        return ()  # sampling runs within training, and its passes are too short to pay for a merge each
    weight, bias, adapters = layer.weight, layer.bias, _active(layer)
    drops = layer.training and any(_dropout(layer, name) for name in adapters)
    if drops or len(adapters) > 1 or weight.requires_grad or (bias is not None and bias.requires_grad):
        return ()
    if not adapters:
        return weight, bias, None, None
    return weight, bias, *_factors(layer, *adapters)


def _dropout(layer: lora.Linear, name: str) -> float:
    return getattr(layer.lora_dropout[name], "p", 0)


def _factors(layer: lora.Linear, name: str) -> tuple[Tensor, Tensor]:
    return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


class _MergedLinear(torch.autograd.Function):
    """`inputs @ (weight + up @ down).T + bias`, with no gradient for `weight` and `bias`."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor
    ) -> Tensor:
        context.weight = weight
        context.save_for_backward(None if down is None else inputs, down, up)
        return product(inputs, _merged(weight, down, up), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, up = context.saved_tensors
        is_needed = context.needs_input_grad[0]
        of_inputs = product(gradient, _merged(context.weight, down, up).T) if is_needed else None
        return of_inputs, None, None, *_lora_gradients(gradient, inputs, down, up)


def _merged(weight: Tensor, down: Tensor | None, up: Tensor) -> Tensor:
    """Add a LoRA's update to a weight. `down` is None for a layer with no LoRA."""
    return weight if down is None else weight.addmm(up, down)


def _lora_gradients(
    gradient: Tensor, inputs: Tensor, down: Tensor | None, up: Tensor
) -> tuple[Tensor | None, ...]:
    """Compute the gradients of a LoRA's two factors from that of the layer's output."""
    if down is None:
        return None, None
    rows, gradients = inputs.flatten(0, -2), gradient.flatten(0, -2)
    return product(gradients, up.T).T @ rows, gradients.T @ product(rows, down)


def _active(layer: Linear) -> tuple[str, ...]:
    if isinstance(layer, nn.Linear):
        return ()
    return tuple(name for name in layer.active_adapters if name in layer.lora_A)
