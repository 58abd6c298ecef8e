"""One end of the channel between the scheduler and a front-end process.

It works like a worker's: messages travel in packets on a Unix socket, and large tensors in shared
memory. All that is sent in one turn of the event loop makes one packet, so a busy server spends one
system call on many requests.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

from clearspan_engines.protocol.frames import Frame
from clearspan_engines.protocol.packets import ENCODING_ERRORS, Unpacker
from clearspan_engines.protocol.shared_memory import SharedMemory

from ...tasks import report_exception, reporting_exceptions
from ...workers.frame_sender import FrameSender

_TRIM_SECS = 2.0


class ProcessLink(asyncio.Protocol):
    """Sends messages, and gives each one that arrives to the entry for its type in `handlers`."""

    def __init__(self, memory: SharedMemory, incoming_type: Any) -> None:
        self.handlers: dict[type, Callable[[Any], object]] = {}
        # These let the owner add to a packet, and replace a message that cannot be encoded.
        self.before_flush: Callable[[], None] = lambda: None
        self.substitute: Callable[[Frame, Exception], Frame | None] = lambda message, error: None
        self.on_congestion: Callable[[], None] = lambda: None
        self.is_congested = False  # The other side reads more slowly than this one writes.
        self.closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._memory = memory
        self._sender = FrameSender(memory)
        self.outbound, self.take_back = self._sender.outbound, self._sender.take_back
        self._unpacker = Unpacker(incoming_type, memory.open_block)
        self._outbox: list[Frame] = []
        self._is_flush_due = False
        self._trimmer: asyncio.TimerHandle | None = None

    async def connect(self, sock: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=sock)

    def send(self, message: Frame) -> None:
        self._outbox.append(message)
        if not self._is_flush_due:
            self.flush_soon()

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        """Close the socket, once all that was sent has been written."""
        self._flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        handlers = self.handlers
        for message in self._unpacker.feed(data):
            try:
                handlers[type(message)](message)
            except Exception as error:  # The packet's other messages must still be handled.
                report_exception(error)

    def pause_writing(self) -> None:
        self.is_congested = True
        self.on_congestion()

    def resume_writing(self) -> None:
        self.is_congested = False
        self.on_congestion()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sender.close()
        self._memory.close()
        self.closed.set()

    def _flush(self) -> None:
        self.before_flush()
        messages, self._outbox, self._is_flush_due = self._outbox, [], False
        if not messages or self.closed.is_set():
            return
        try:
            self._sender.send(self._transport, messages)
        except ENCODING_ERRORS:
            self._send_singly(messages)
        if self._trimmer is None:
            self._trimmer = self._loop.call_later(_TRIM_SECS, self._trim)

    def _send_singly(self, messages: list[Frame]) -> None:
        for message in messages:
            try:
                self._sender.send(self._transport, (message,))
            except ENCODING_ERRORS as error:
                with reporting_exceptions():
                    if (substitute := self.substitute(message, error)) is None:
                        raise
                    self._sender.send(self._transport, (substitute,))

    def _trim(self) -> None:
        is_due = self._memory.trim()
        self._trimmer = self._loop.call_later(_TRIM_SECS, self._trim) if is_due else None
