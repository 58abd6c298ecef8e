"""Wraps libnghttp2, which does no I/O. This is the only module that imports its binding, `ngh2`.

The library reads a whole batch of bytes before it reports the first event, so a stream, or the
session itself, may be gone by the time we act on an event. The methods here do nothing in that
case, because a later event reports the end.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Protocol

import ngh2
from ngh2 import ErrorCode as ErrorCode

from ..limits import HEADER_OVERHEAD_BYTES

HeaderFields = tuple[tuple[bytes, bytes], ...]

MAX_STREAMS = 10_000  # A client holds further calls back by itself.
MAX_WINDOW_BYTES = 2**31 - 1
STREAM_WINDOW_BYTES = 1 << 20
_SETTINGS: dict[int, int] = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: 64 << 10,
}
_GONE = (ngh2.StreamProtocolError, ngh2.ConnectionStateError)


class StreamEvents(Protocol):
    """Is told what the client did to its streams."""

    def on_request(
        self, stream_id: int, headers: dict[bytes, bytes], header_bytes: int, is_last: bool
    ) -> None: ...
    def on_data(self, stream_id: int, data: bytes, is_last: bool) -> None: ...
    def on_stream_closed(self, stream_id: int, why: str) -> None: ...
    def on_window_update(self, stream_id: int) -> None: ...
    def on_settings(self) -> None: ...


class ConnectionEvents(Protocol):
    """Is told what the client did to the connection as a whole."""

    def on_ping(self) -> None: ...
    def on_ping_ack(self, payload: bytes) -> None: ...
    def on_malformed_request(self) -> None: ...
    def on_session_ended(self, problem: str) -> None: ...


class ConnectionAbuseError(Exception):
    """The client went past a limit that protects the server, so its connection cannot go on."""

    def goaway_frame(self, last_stream_id: int) -> bytes:
        """Encode the frame that tells the client. A session that has failed encodes nothing."""
        payload = struct.pack(">II", last_stream_id, ErrorCode.ENHANCE_YOUR_CALM)
        payload += str(self).encode()
        return len(payload).to_bytes(3) + b"\x07" + bytes(5) + payload


class Http2Session:
    """The protocol state of one connection. All that is sent waits here for `take_output`."""

    def __init__(self, max_header_bytes: int) -> None:
        # Headers a little past the limit fail only their call. Past this, the connection ends.
        max_list_bytes = 2 * max_header_bytes + (16 << 10)
        configuration = ngh2.Configuration(
            max_inbound_header_list_size=max_list_bytes,
            max_inbound_header_count=max_list_bytes // HEADER_OVERHEAD_BYTES,
            max_continuations=1024,
            max_outbound_ack=50_000,
            # It is normal for a gRPC client to cancel thousands of calls at once.
            stream_reset_rate_limit=(1 << 40, 1 << 40),
            # Each response has new trace ids, which would only churn a compression table.
            max_deflate_dynamic_table_size=0,
        )
        self._native = ngh2.Connection(ngh2.Role.SERVER, configuration)
        self._native.initiate_connection(_SETTINGS)
        # The streams' windows and the byte budget are the limits, so this window is wide open.
        self._native.set_local_window_size(MAX_WINDOW_BYTES)
        self.take_output: Callable[[], bytes] = self._native.data_to_send

    @property
    def has_output(self) -> bool:
        return self._native.want_write

    def receive(self, data: bytes | memoryview) -> None:
        """Parse bytes from the client, preface included. Raises ConnectionAbuseError."""
        try:
            self._native.receive_data(data)
        except ngh2.DenialOfServiceError as error:
            problem = "the client sent a flood of frames, or far more than --max-header-bytes"
            raise ConnectionAbuseError(problem) from error

    def dispatch(self, streams: StreamEvents, connection: ConnectionEvents) -> bool:
        """Report what `receive` and `take_output` have caused. Returns whether there was any."""
        events, cancelled_id = self._native.events(), 0
        for event in events:
            if type(event) is ngh2.DataReceived:
                streams.on_data(event.stream_id, event.data, event.end_stream)
            elif type(event) is ngh2.RequestReceived:
                fields = event.headers
                size = len(b"".join(chain(*fields))) + HEADER_OVERHEAD_BYTES * len(fields)
                streams.on_request(event.stream_id, dict(fields), size, event.end_stream)
            elif type(event) is ngh2.StreamClosed:
                # A stream that was answered or cancelled has been closed for that reason already.
                streams.on_stream_closed(event.stream_id, "the client broke a rule of HTTP/2")
                if event.error_code == ErrorCode.PROTOCOL_ERROR and event.stream_id != cancelled_id:
                    connection.on_malformed_request()
            elif type(event) is ngh2.StreamReset:
                cancelled_id = event.stream_id
                streams.on_stream_closed(event.stream_id, "the client cancelled it")
            elif type(event) is ngh2.TrailersReceived:
                streams.on_data(event.stream_id, b"", True)
            elif type(event) is ngh2.WindowUpdated:
                streams.on_window_update(event.stream_id)
            elif type(event) is ngh2.SettingsReceived:
                streams.on_settings()
            elif type(event) is ngh2.PingReceived:
                connection.on_ping()
            elif type(event) is ngh2.PingAcknowledged:
                connection.on_ping_ack(event.opaque_data)
            elif type(event) is ngh2.ConnectionClosed:
                # After an orderly GOAWAY, the library ends a session only if no stream is open.
                connection.on_session_ended("the client broke a rule of HTTP/2")
        return bool(events)

    def has_stream(self, stream_id: int) -> bool:
        """Whether the stream is open. It is from the first frame of its headers."""
        with suppress(*_GONE, ValueError):
            self._native.stream_local_window_size(stream_id)
            return True
        return False

    def send_window(self, stream_id: int) -> int:
        """The bytes that flow control allows now on a stream, or with 0 on the connection."""
        try:
            if stream_id:
                return self._native.stream_remote_window_size(stream_id)
            return self._native.remote_window_size
        except _GONE:
            return 0

    def set_receive_window(self, stream_id: int, size: int) -> None:
        """Keep the client's credit topped up to this size. Credit already given stays valid."""
        with suppress(*_GONE):
            self._native.set_local_window_size(size, stream_id=stream_id)

    def send(
        self, stream_id: int, headers: HeaderFields, data: bytes, trailers: HeaderFields
    ) -> None:
        """Send the next parts of a response. Any of the three may be empty."""
        try:
            if headers:
                self._native.send_response(stream_id, headers)
            if data:
                self._native.send_data(stream_id, data)
            if trailers:
                self._native.send_trailers(stream_id, trailers)
        except _GONE:
            pass

    def send_without_body(self, stream_id: int, headers: HeaderFields) -> None:
        with suppress(*_GONE):
            self._native.send_response(stream_id, headers, end_stream=True)

    def reset(self, stream_id: int, code: ErrorCode) -> None:
        with suppress(*_GONE):
            self._native.reset_stream(stream_id, code)

    def ping(self, payload: bytes) -> None:
        with suppress(*_GONE):
            self._native.ping(payload)

    def send_shutdown_notice(self) -> None:
        """Send a GOAWAY that asks the client to open no more streams, but refuses none."""
        with suppress(*_GONE):
            self._native.send_shutdown_notice()

    def send_goaway(self, last_stream_id: int) -> None:
        """Tell the client that no later stream is served."""
        with suppress(*_GONE):
            self._native.send_goaway(last_stream_id=last_stream_id)
