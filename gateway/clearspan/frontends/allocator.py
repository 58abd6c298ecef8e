"""Lets a process reuse the memory of one large request for the next.

glibc gives freed memory back to the system as soon as a few megabytes of it lie together. The next
large body then takes a page fault for every 4 KiB, which costs more than copying it. glibc raises
its two thresholds by itself after it has freed a large block, and this starts them at the highest
values that it would choose.
"""

import ctypes
import os

# These two are the parameters' numbers in malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 32 << 20
_KEPT_FREE_BYTES = 64 << 20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")


def keep_freed_memory() -> None:
    """Tune this process's allocator, unless its operator has, or it is not glibc's."""
    if "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or os.environ.keys() & _VARIABLES:
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
