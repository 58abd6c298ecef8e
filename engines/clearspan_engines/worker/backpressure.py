"""Holds a stream's producer back while its reader is behind, without holding up other requests.

The gateway pauses a call when its client reads too slowly. What `send` does then depends on the
thread that called it:

- A thread of the request's own waits until the call is resumed.
- The thread of `execute`, or of a pool, waits once and briefly, since other requests need it.
- An event loop, or a thread that sends for several requests, never waits.

Responses that are sent to a paused call pile up in the gateway, so their bytes are counted, and the
request fails at --max-stream-buffer-bytes.
"""

import asyncio
import threading

from ..findings.catalogue.lifecycles import READER_TOO_SLOW
from ..findings.finding import Finding
from ..protocol.frames import Response
from ..protocol.shared_memory import data_size
from .ledger import Ledger
from .reporter import Reporter
from .state import WorkerCall, WorkerState

# The longest wait on the thread of `execute` or of a pool, which other requests need.
_MAX_WAIT_SECS = 2.0
# A buffered response costs the gateway about this much beside its data.
_RESPONSE_OVERHEAD_BYTES = 256


class Backpressure:
    """Decides whether a sender waits for a paused stream, and bounds what it buffers."""

    def __init__(self, state: WorkerState, reporter: Reporter, ledger: Ledger) -> None:
        self._state, self._reporter, self._ledger = state, reporter, ledger
        self._changed = threading.Condition()

    def note_sender(self, call: WorkerCall) -> bool:
        """Remember that this thread sends for `call`, and return whether it is shared."""
        future = self._ledger.this_thread.future
        if future is None:
            return False
        if len(future.served) < 2 and call.id not in future.served:
            future.served += (call.id,)
        return future.batch is not call.batch or len(future.served) > 1

    def wake(self) -> None:
        """Have the waiting senders look again, because a call was resumed or cancelled."""
        with self._changed:
            self._changed.notify_all()

    def hold_back(self, call: WorkerCall, response: Response) -> Finding | None:
        """Wait, if this thread may, after a send to a paused call.

        Return the finding with which the call must fail, if it has now buffered too much.
        """
        if asyncio._get_running_loop() is None and not self.note_sender(call):
            future = self._ledger.this_thread.future
            own_thread = future is not None and future.kind == "thread"
            if own_thread:
                # The first request may have started a thread that is meant to serve all requests.
                while not (self._others_need_a_thread() or self._wait(call, 0.5)):
                    pass
            elif not call.buffered_bytes:
                self._wait(call, _MAX_WAIT_SECS)
        return self._buffer(call, response) if call.paused and not call.cancelled else None

    def _wait(self, call: WorkerCall, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: call.cancelled or not call.paused, seconds)

    def _others_need_a_thread(self) -> bool:
        return any(call.batch.is_idle() for call in list(self._state.calls.values()))

    def _buffer(self, call: WorkerCall, response: Response) -> Finding | None:
        sizes = (data_size(tensor.data) for tensor in response.outputs or ())
        call.buffered_bytes += _RESPONSE_OVERHEAD_BYTES + sum(sizes)
        limit = self._reporter.limits.max_stream_buffer_bytes
        if call.buffered_bytes <= limit:
            return None
        return self._reporter.finding(
            READER_TOO_SLOW,
            f"the reader of a stream from model `{self._reporter.model}` fell more than {limit} "
            "bytes behind, and the model cannot wait without holding up other requests",
            "read faster, send from a thread for each request, or raise --max-stream-buffer-bytes",
            setting="--max-stream-buffer-bytes",
            limit=limit,
        )
