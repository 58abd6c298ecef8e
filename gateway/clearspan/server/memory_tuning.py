"""Tunes the garbage collector and the allocator for a process that serves."""

import gc

from ..frontends.allocator import keep_freed_memory


def tune_memory() -> None:
    """Call this once the process has started."""
    # What exists by now lives for ever, and requests are freed without the collector.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    keep_freed_memory()
