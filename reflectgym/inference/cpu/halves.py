"""Keeping float32 weights in 16 bits where that loses nothing. Products with them are still in float32.

Most models are published in 16 bits, and a pass of a few tokens spends its time reading the weights.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

SMALLEST_STEP = 2.0**-24  # of float16. A weight that is nearly 0 may round by half of it

_packed: WeakKeyDictionary[nn.Module, dict[int, tuple[Tensor, Any]]] = WeakKeyDictionary()


def packed_halves(layers: Sequence[nn.Linear]) -> Any:
    """These layers' weights, one above the other, for `halves_product`. It is None where they would round.

    Packing is slow, so the result lasts as long as the weights stay the same.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    # Torch does not count every change in place, so the values themselves are checked.
    sums = torch.cat([layer.weight.sum(1) for layer in layers])
    known = _packed.setdefault(layers[0], {})
    if len(layers) not in known or not torch.equal(known[len(layers)][0], sums):
        weight = torch.cat([layer.weight for layer in layers])
        is_exact = all(
            (part.half().float() - part).abs_().max() < SMALLEST_STEP for part in weight.split(1024)
        )
        known[len(layers)] = sums, torch.ops.quantized.linear_prepack_fp16(weight) if is_exact else None
    return known[len(layers)][1]


def halves_product(rows: Tensor, packed: Any) -> Tensor:
    """Compute `rows @ weight.T`."""
    return torch.ops.quantized.linear_dynamic_fp16.default(rows, packed)
