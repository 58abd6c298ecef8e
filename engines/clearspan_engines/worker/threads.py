"""The worker's own threads, which the ledger leaves out."""

import threading
from collections.abc import Callable

start_untracked = threading.Thread.start  # This is taken before the hooks replace it.


def start_own_thread(
    name: str, target: Callable[[], object], report_bug: Callable[[BaseException], object]
) -> threading.Thread:
    """Start a daemon thread that the ledger does not track.

    An exception goes to `report_bug`, since a model may have replaced `threading.excepthook`.
    """

    def run() -> None:
        try:
            target()
        except BaseException as error:
            report_bug(error)

    thread = threading.Thread(target=run, name=f"clearspan-{name}", daemon=True)
    start_untracked(thread)
    return thread
