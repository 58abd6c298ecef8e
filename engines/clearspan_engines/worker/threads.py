"""The worker's own threads, which the ledger leaves out."""

import threading
from collections.abc import Callable

start_untracked = threading.Thread.start  # taken before the hooks replace it


def start_own_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"clearspan-{name}", daemon=True)
    start_untracked(thread)
    return thread
