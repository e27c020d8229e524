"""Spending less time on memory: in the allocator, and in the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

MOST_GROWTH = 1.25  # over what an update needs, before the heap's gaps are given back


def return_freed_memory() -> None:
    """Give the heap's gaps back to the system. They stay resident, though few later tensors fit in them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class GrowthLimit:
    """Keeps gaps from piling up in the heap, as they do when each update's tensors have other sizes.

    Giving them back after every update would cost a quarter more time, in page faults.
    """

    def __init__(self) -> None:
        self._needed, self._has_gaps = 0, False

    def after_update(self) -> None:
        resident = psutil.Process().memory_info().rss
        if not self._has_gaps:
            self._needed, self._has_gaps = max(self._needed, resident), True
        elif resident > MOST_GROWTH * self._needed:
            return_freed_memory()
            self._has_gaps = False


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which would go through the millions of loaded objects time and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, unvisited
        if was_on:
            gc.enable()
