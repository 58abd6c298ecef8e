"""The worker's own threads, which the ledger leaves out."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_start_untracked = threading.Thread.start  # This is taken before the hooks replace it.
# A process may hold several workers (see `embedded/` and `instance_threads.py`). This is then the
# `WorkerContext` that the running code belongs to, and is carried into threads. Else it is None.
embedded_worker: ContextVar[Any] = ContextVar("embedded_worker", default=None)


def start_own_thread(
    name: str, target: Callable[[], object], report_bug: Callable[[BaseException], object]
) -> threading.Thread:
    """Start a daemon thread that the ledger does not track.

    An exception goes to `report_bug`, since a model may have replaced `threading.excepthook`.
    """

    worker = embedded_worker.get()

    def run() -> None:
        embedded_worker.set(worker)
        try:
            target()
        except BaseException as error:
            report_bug(error)

    thread = threading.Thread(target=run, name=f"clearspan-{name}", daemon=True)
    _start_untracked(thread)
    return thread
