"""The processes of one run, as `torchrun` or `accelerate launch` starts them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

T = TypeVar("T")


def _distributed() -> Any:
    """It is None until torch is imported, so that what needs no model can count its one process."""
    return sys.modules.get("torch.distributed")


def count() -> int:
    """How many processes the run has."""
    joined = _distributed() and _distributed().is_available() and _distributed().is_initialized()
    return _distributed().get_world_size() if joined else 1


def index() -> int:
    """This process's rank, from 0."""
    return _distributed().get_rank() if count() > 1 else 0


def share(items: int) -> range:
    """The indices of this rank's share of the items. Neighbours stay together, since they share prefixes."""
    return range(items * index() // count(), items * (index() + 1) // count())


def gathered(own: Sequence[T]) -> list[T]:
    """Every rank's items, in the order of the ranks. All ranks must call this."""
    if count() == 1:
        return list(own)
    parts: list[Any] = [None] * count()
    _distributed().all_gather_object(parts, own)
    return [item for part in parts for item in part]


def from_first(own: T) -> T:
    """The first rank's value. All ranks must call this."""
    box = [own]
    if count() > 1:
        _distributed().broadcast_object_list(box)
    return box[0]


def mean(tensor: Tensor) -> Tensor:
    """The mean of the ranks' tensors, computed in place. All ranks must call this."""
    _distributed().all_reduce(tensor)
    return tensor.div_(count())


def whole(tensor: Any) -> Tensor:
    """Gather a tensor's shards. Under FSDP, all ranks must call this."""
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def placed_like(weight: Any, value: Tensor) -> Tensor:
    """Put a whole tensor on the weight's device, and shard it as the weight is sharded."""
    if not hasattr(weight, "device_mesh"):
        return value.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(weight.device), weight.device_mesh, weight.placements)


@contextmanager
def whole_weights(model: nn.Module) -> Iterator[None]:
    """Under FSDP, gather the weights once, so that each rank can run as many passes as it needs."""
    sharded: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    for module in sharded:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    try:
        yield
    finally:
        for module in sharded:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()
