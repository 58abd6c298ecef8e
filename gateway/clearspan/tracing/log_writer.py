"""Writes the log's lines from a thread, so that a full pipe or a hung disk blocks nothing else."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

_MAX_QUEUED_BYTES = 16 << 20
# This is Python's own cost for each queued line, which matters when the lines are short.
_LINE_OVERHEAD_BYTES = 64
_BYTES_PER_WRITE = 64 << 10
_FLUSH_PATIENCE_SECS = 1.0
_MAX_FLUSH_SECS = 5.0


class LogWriter:
    """A bounded queue of lines in front of a file descriptor. Any thread may use it."""

    def __init__(
        self,
        open_descriptor: Callable[[], int],
        describe_loss: Callable[[int], bytes],
    ) -> None:
        """Both callbacks run on the writer's thread, where `open_descriptor` is free to block.

        `describe_loss` makes the line that says how many lines were dropped.
        """
        self._open_descriptor = open_descriptor
        self._describe_loss = describe_loss
        self._descriptor: int | None = None
        self._is_mid_line = False  # A write failed partway, so the next must start a new line.
        self._lines = deque[bytes]()
        self._queued_bytes = 0  # This includes the lines that are being written.
        self._dropped = 0
        self._busy_since: float | None = None  # The write in progress began at this time.
        # The lock is reentrant, because a finalizer or a signal handler may log at any point.
        self._changed = threading.Condition(threading.RLock())
        threading.Thread(target=self._run, name="clearspan-log", daemon=True).start()

    def put(self, line: bytes, *, is_bulk: bool = False) -> None:
        """Queue a line, or drop it if the queue is full.

        Bulk lines get only three quarters of the queue, so that a model that prints without end
        leaves room for the server's own warnings.
        """
        limit = _MAX_QUEUED_BYTES * 3 // 4 if is_bulk else _MAX_QUEUED_BYTES
        size = len(line) + _LINE_OVERHEAD_BYTES
        with self._changed:
            if self._queued_bytes + size > limit:
                self._dropped += 1
                return
            self._lines.append(line)
            self._queued_bytes += size
            self._changed.notify_all()

    def flush(self) -> bool:
        """Wait until the queue is empty. Returns False if the output is stuck, or too slow."""
        deadline = monotonic() + _MAX_FLUSH_SECS
        with self._changed:
            while self._lines or self._busy_since is not None:
                stuck_at = (self._busy_since or monotonic()) + _FLUSH_PATIENCE_SECS
                if (wait_secs := min(stuck_at, deadline) - monotonic()) <= 0:
                    return False
                self._changed.wait(wait_secs)
        return True

    def _run(self) -> None:
        while True:
            lines = self._take()
            is_written = self._write(b"".join(lines))
            with self._changed:
                self._queued_bytes -= sum(map(len, lines)) + len(lines) * _LINE_OVERHEAD_BYTES
                self._dropped += 0 if is_written else len(lines)
                # The report waits until the output works again and has caught up.
                lost = self._dropped if is_written and not self._lines else 0
            is_reported = lost and self._write(self._describe_loss(lost))
            with self._changed:
                self._dropped -= lost if is_reported else 0
                self._busy_since = None
                self._changed.notify_all()

    def _take(self) -> list[bytes]:
        lines, size = [], 0
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            while self._lines and size < _BYTES_PER_WRITE:
                lines.append(self._lines.popleft())
                size += len(lines[-1])
            self._busy_since = monotonic()
        return lines

    def _write(self, data: bytes) -> bool:
        """Write all the data. Returns False if the disk is full, or the pipe has no reader."""
        rest = b"\n" + data if self._is_mid_line else data
        try:
            if self._descriptor is None:
                self._descriptor = self._open_descriptor()
            while rest:
                try:
                    count = os.write(self._descriptor, rest)
                except BlockingIOError:  # The parent process made the pipe non-blocking.
                    select.select([], [self._descriptor], [])
                else:
                    self._is_mid_line = not rest[:count].endswith(b"\n")
                    rest = rest[count:]
        except OSError:
            return False
        return True
