"""Spending less time on memory: in the allocator, and in the garbage collector."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 256 << 20  # bytes
MOST_KEPT_FREE = 2**31 - 1
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch reads it once, for its first tensor


def keep_freed_memory() -> None:
    """For the next tensor. Fresh pages from the system can cost a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.update({**HUGE_PAGES, **os.environ})
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, MOST_KEPT_FREE)


def return_freed_memory() -> None:
    """What a large index was built in is too scattered to hold tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Loading makes millions of objects that stay, and the collector would go through them time and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, unvisited
        if was_on:
            gc.enable()
