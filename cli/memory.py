"""Keeping freed memory for the next tensor. Fresh pages from the system can cost a third of a CPU step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 256 << 20  # bytes
MOST_KEPT_FREE = 2**31 - 1


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, MOST_KEPT_FREE)
