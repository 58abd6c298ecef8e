"""Holds a stream's producer back while its reader is behind, without holding up other requests."""

from __future__ import annotations

import asyncio
import threading
from typing import TYPE_CHECKING

from ..findings.catalogue.lifecycles import READER_TOO_SLOW
from ..protocol.frames import Response
from ..protocol.shared_memory import data_size

if TYPE_CHECKING:
    from .calls import Call
    from .context import Desk

# How long `execute` or a pool's thread waits for a reader: other requests need that thread.
_PATIENCE_SECS = 2.0
# About what a buffered response costs the gateway beside its data.
_RESPONSE_OVERHEAD_BYTES = 256


class Backpressure:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._changed = threading.Condition()

    def note_sender(self, call: Call) -> bool:
        """Remember that this thread sends for `call`. Returns whether it is a shared thread."""
        future = self._desk.ledger.of_this_thread()
        if future is None:
            return False
        if len(future.served) < 2 and call.id not in future.served:
            future.served += (call.id,)
        return future.batch is not call.batch or len(future.served) > 1

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def hold_back(self, call: Call, response: Response) -> None:
        """Called after a send to a paused call: wait if this thread may, or else count the cost."""
        if asyncio._get_running_loop() is None and not self.note_sender(call):
            future = self._desk.ledger.of_this_thread()
            own_thread = future is not None and future.kind == "thread"
            if own_thread:
                # A thread that the first request happened to start may be everyone's.
                while not (self._others_need_a_thread() or self._wait(call, 0.5)):
                    pass
            elif not call.buffered_bytes:
                self._wait(call, _PATIENCE_SECS)
        if call.paused and not call.cancelled:
            self._buffer(call, response)

    def _wait(self, call: Call, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: call.cancelled or not call.paused, seconds)

    def _others_need_a_thread(self) -> bool:
        return any(call.batch.is_idle() for call in list(self._desk.calls.values()))

    def _buffer(self, call: Call, response: Response) -> None:
        desk = self._desk
        sizes = (data_size(tensor.data) for tensor in response.outputs or ())
        call.buffered_bytes += _RESPONSE_OVERHEAD_BYTES + sum(sizes)
        limit = desk.limits.max_stream_buffer_bytes
        if call.buffered_bytes > limit:
            call.fail(
                desk.finding(
                    READER_TOO_SLOW,
                    f"the reader of a stream from model `{desk.model}` fell more than {limit} "
                    "bytes behind, and the model cannot wait without holding up other requests",
                    "read faster, send from a thread for each request, or raise "
                    "--max-stream-buffer-bytes",
                    setting="--max-stream-buffer-bytes",
                    limit=limit,
                )
            )
