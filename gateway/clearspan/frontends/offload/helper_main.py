"""A helper process: it calls each function that arrives on its socket, and sends the result."""

import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from io import BufferedRWPair
from pathlib import Path

from ..allocator import keep_freed_memory
from .outcomes import catch_fault
from .pickling import send


def main() -> None:
    # A service manager may signal every process at once, but the gateway drains its requests first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # When memory runs out, the kernel should end this process before the gateway or a model.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    keep_freed_memory()
    with socket.socket(fileno=sys.stdin.fileno()).makefile("rwb") as channel:
        while channel.peek(1):
            _serve_one(channel)


def _serve_one(channel: BufferedRWPair) -> None:
    work = pickle.load(channel)
    try:
        reply = catch_fault(work), ""
    except Exception:
        reply = None, traceback.format_exc()
    del work  # The request's data is freed before the gateway makes its copy of the result.
    send(reply, channel)


if __name__ == "__main__":
    main()
