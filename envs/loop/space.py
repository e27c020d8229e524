"""A space of all strings. Gymnasium's `Text` rejects Unicode, and garbles it in shared memory."""

import multiprocessing
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Text
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

SLOT_BYTES = 1 << 22
_HEADER_BYTES = 4


class AnyText(Text):
    """A Gymnasium space that contains every string."""

    def __init__(self) -> None:
        super().__init__(max_length=32)  # the length of a sample, not a limit

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "AnyText()"


class _SharedStrings(Sequence[str]):
    """`AsyncVectorEnv` reads shared memory once and copies that at every step, so this is a live view."""

    def __init__(self, memory: Any) -> None:
        self._slots = _slots(memory)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        slot = self._slots[index]
        size = int.from_bytes(slot[:_HEADER_BYTES].tobytes())
        return slot[_HEADER_BYTES : _HEADER_BYTES + size].tobytes().decode(errors="surrogatepass")

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return tuple(self)


def _slots(memory: Any) -> np.ndarray:
    return np.frombuffer(memory.get_obj(), dtype=np.uint8).reshape(-1, SLOT_BYTES)


@create_shared_memory.register(AnyText)
def _create(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.Array("B", n * SLOT_BYTES)


@read_from_shared_memory.register(AnyText)
def _read(space: AnyText, shared_memory: Any, n: int = 1) -> _SharedStrings:
    return _SharedStrings(shared_memory)


@write_to_shared_memory.register(AnyText)
def _write(space: AnyText, index: int, value: str, shared_memory: Any) -> None:
    data = value.encode(errors="surrogatepass")
    if len(data) + _HEADER_BYTES > SLOT_BYTES:
        raise ValueError(f"An observation is over {SLOT_BYTES:,} bytes. Pass shared_memory=False.")
    framed = len(data).to_bytes(_HEADER_BYTES) + data
    _slots(shared_memory)[index, : len(framed)] = np.frombuffer(framed, dtype=np.uint8)
