"""TLS between a socket and its connection.

The event loop's own TLS hides a connection until its handshake is over, hides the bytes that
wait for a slow reader, and on closing waits for a peer that may never answer. Each of the three
would defeat a limit.
"""

import asyncio
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

_PIECE_BYTES = 256 << 10


class TlsLayer(asyncio.Protocol):
    """Acts as the protocol of a socket, and as the transport of the connection inside."""

    def __init__(self, context: ssl.SSLContext, inner: asyncio.Protocol) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._is_half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        socket = self._socket = cast(asyncio.Transport, transport)
        self.abort, self.is_closing = socket.abort, socket.is_closing
        self.pause_reading, self.resume_reading = socket.pause_reading, socket.resume_reading
        self.get_write_buffer_size = socket.get_write_buffer_size
        self.get_extra_info = socket.get_extra_info
        self._inner.connection_made(cast(asyncio.Transport, self))

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        self._inner = asyncio.Protocol()  # This breaks the reference cycle between the two.

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self._inner = protocol

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        pieces, is_over = [], True
        try:
            while piece := self._session.read(16 << 10):  # Reading also drives the handshake.
                pieces.append(piece)
        except ssl.SSLWantReadError:
            is_over = False
        except ssl.SSLError:
            pieces.clear()
        self._flush()  # After an error, this sends the alert that tells the client why.
        if pieces:
            self._inner.data_received(b"".join(pieces))
        if is_over:
            self.close()

    def write(self, data: bytes | memoryview) -> None:
        if self._socket.is_closing():
            return
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self._session.write(view[start : start + _PIECE_BYTES])
            self._flush()

    def writelines(self, parts: Iterable[bytes | memoryview]) -> None:
        for part in parts:
            self.write(part)

    def write_eof(self) -> None:
        if not self._is_half_closed:
            self._send_close_notify()
            self._is_half_closed = True
            self._socket.write_eof()

    def close(self) -> None:
        self._send_close_notify()
        self._socket.close()

    def _send_close_notify(self) -> None:
        with suppress(ssl.SSLError):
            self._session.unwrap()
        self._flush()

    def _flush(self) -> None:
        data = self._outgoing.read()
        if data and not (self._is_half_closed or self._socket.is_closing()):
            self._socket.write(data)
