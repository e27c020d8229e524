"""Tuning the allocator. It holds for the whole process, so only the command line does it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 256 << 20  # bytes
MOST_KEPT_FREE = 2**31 - 1
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch reads it once, for its first tensor


def keep_freed_memory() -> None:
    """Make glibc keep freed blocks, so that new tensors avoid page faults."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.update({**HUGE_PAGES, **os.environ})
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, MOST_KEPT_FREE)
