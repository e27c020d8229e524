"""Spending less time on memory: in the allocator, and in the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager


def return_freed_memory() -> None:
    """Give back the memory in which an index was built. It is too scattered to hold tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
