"""Decoding steps of one fixed shape. On a GPU each is replayed as a CUDA graph, which launches no kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reflectgym.errors import ReflectGymError
from reflectgym.policies.attention import run_packed
from reflectgym.policies.decoding import PackedDecoder

WARM_UP_PASSES = 2


class StaticDecoder(PackedDecoder):
    """In a pass that reads no new context, every slot takes part. Idle ones write to a spare column."""

    shares_twins = False  # copying a twin's cache is no step of the fixed shape

    def __init__(self, model: Any, slots: int) -> None:
        super().__init__(model, slots)
        self._inputs = torch.zeros(2, slots, dtype=torch.long, device=model.device)  # ids and positions
        self._capacity = 0  # of the cache that the step was recorded on
        self._replay: Callable[[], Tensor] = self._step

    def _can_decode_jointly(self, decoding: int, live: int) -> bool:
        return True

    def _forward(self, ids: Sequence[int], positions: Sequence[int], keep: Sequence[int]) -> Tensor:
        capacity = self._tokens.shape[1]
        if self._prefills or self._layers[0][0].shape[2] < capacity:
            return super()._forward(ids, positions, keep)
        slots = self._decoding[0]
        self._inputs[1] = capacity - 1
        self._inputs[:, slots] = self._inputs.new_tensor([ids, positions])
        if capacity != self._capacity:
            self._capacity = capacity
            self._replay = _recorded(self._step) if self._inputs.is_cuda else self._step
        return self._replay()[slots[list(keep)]]

    def _step(self) -> Tensor:
        """It reads only `_inputs` and the cache, and never waits for the device."""
        ids, positions = self._inputs
        slots = torch.arange(len(ids), device=ids.device)
        visible = torch.arange(self._capacity, device=ids.device) <= positions[:, None]
        self._decoding, self._visible = torch.stack([slots, positions]), visible[:, None, None]
        return run_packed(self.model, ids, positions, slots, self)


def _recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Running a step again writes the same keys and values again, so warming up does no harm."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_PASSES):
            expected = step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    if not torch.allclose(replay(), expected, rtol=0.02, atol=0.02):
        raise ReflectGymError("This model's CUDA graph gives other logits. Set policy.static_cache=false.")
    return replay
