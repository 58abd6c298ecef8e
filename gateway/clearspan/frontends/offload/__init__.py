"""Keeps work whose cost grows with a request's size from holding up other requests.

The code that reads or writes a wire format is ordinary blocking code, and is first tried on the
event loop. Where it meets something large, it calls `leave_loop` or `compute`, which raise
TooHeavyError there. The caller then runs the same code again through an `Offloader`. So a function
must change nothing that matters before the point at which it may leave the loop.

| Size of the work      | Where it runs          | Why                                          |
|-----------------------|------------------------|----------------------------------------------|
| Up to INLINE_BYTES    | The event loop         | It takes a few milliseconds at worst.        |
| Up to 4 MiB           | Its model's thread     | No single C call holds the GIL for long.     |
| More                  | A helper process       | A parser would hold the GIL until it is done.|

Work that releases the GIL by itself, such as decompressing or copying, stays on the thread.
"""

from .lanes import (
    INLINE_BYTES,
    INLINE_COPY_BYTES,
    Offloader,
    TooHeavyError,
    charge,
    compute,
    leave_loop,
)
from .outcomes import catch_fault, unwrap

__all__ = [
    "INLINE_BYTES",
    "INLINE_COPY_BYTES",
    "Offloader",
    "TooHeavyError",
    "catch_fault",
    "charge",
    "compute",
    "leave_loop",
    "unwrap",
]
