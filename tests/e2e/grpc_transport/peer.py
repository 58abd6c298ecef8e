"""A client that shows every frame. The h2 library raises if the server breaks the protocol."""

import gzip
import socket
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.events
import h2.settings
import numpy as np
from hyperframe import frame as wire
from tritonclient.grpc import service_pb2

from harness import TIMEOUT, Model, grpc_request, inp, out
from parsers.http2 import cut_frames, prefixed

MIB = 1 << 20
LARGEST = 2**31 - 1
SERVICE = "/inference.GRPCInferenceService/"
WINDOW = h2.settings.SettingCodes.INITIAL_WINDOW_SIZE
ECHO = Model("echo", "echo.py", inp("IN", "UINT8", [-1]) + out("OUT", "UINT8", [-1]))


def noise(size):
    return np.random.default_rng(size).bytes(size)


def echo_request(data, model="echo", **fields):
    return grpc_request(model, {"IN": np.frombuffer(data, np.uint8)}, **fields)


def framed(request):
    return prefixed(request.SerializeToString())


@dataclass
class Answer:
    headers: dict = field(default_factory=dict)  # with the trailers
    data: bytearray = field(default_factory=bytearray)
    is_over: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers["grpc-status"])

    @property
    def problem(self):
        return unquote(self.headers["grpc-message"])

    def messages(self):
        """Those that are whole."""
        at = 0
        while at + 5 <= len(self.data):
            is_compressed, size = struct.unpack_from(">BI", self.data, at)
            at += 5 + size
            if at <= len(self.data):
                message = bytes(self.data[at - size : at])
                yield gzip.decompress(message) if is_compressed else message

    def echoed(self):
        assert self.status == 0, self.problem
        (message,) = self.messages()
        return service_pb2.ModelInferResponse.FromString(message).raw_output_contents[0]

    def streamed(self):
        return [service_pb2.ModelStreamInferResponse.FromString(m) for m in self.messages()]


class Peer:
    """With `is_generous`, it gives back the window that each DATA frame takes."""

    def __init__(self, server, settings=None, *, is_generous=True, receive_bytes=None):
        self.socket = self._connect(server, receive_bytes)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.answers = defaultdict(Answer)
        self.frames = []
        self.is_generous, self.answers_pings, self.is_closed = is_generous, True, False
        self._unread = b""
        self.h2.initiate_connection()
        if settings:
            self.h2.update_settings(settings)
        self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, method="ModelInfer", metadata=None):
        """Like all that h2 is told, it leaves with the next `flush` or wait."""
        stream = self.h2.get_next_available_stream_id()
        fields = {
            ":method": "POST",
            ":scheme": "http",
            ":authority": "localhost",
            ":path": SERVICE + method,
            "content-type": "application/grpc",
            "te": "trailers",
        }
        self.h2.send_headers(stream, list((fields | (metadata or {})).items()))
        return stream

    def send(self, stream, data, *, end=True):
        view = memoryview(data)
        while view:
            if not self.h2.local_flow_control_window(stream):
                self.wait(lambda: self.h2.local_flow_control_window(stream))
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, bytes(view[:size]))
            view = view[size:]
        if end:
            self.h2.end_stream(stream)

    def start(self, request, method="ModelInfer", metadata=None):
        stream = self.open(method, metadata)
        self.send(stream, framed(request))
        self.flush()
        return stream

    def answer(self, stream):
        self.wait(lambda: self.answers[stream].is_over)
        return self.answers[stream]

    def echo(self, data, metadata=None):
        return self.answer(self.start(echo_request(data), metadata=metadata)).echoed()

    def flush(self):
        if data := self.h2.data_to_send():
            self.socket.sendall(data)

    def inject(self, *frames):
        """Frames, or bytes, that h2 would refuse to send."""
        self.flush()
        self.socket.sendall(b"".join(f if type(f) is bytes else f.serialize() for f in frames))

    def bypass_h2(self):
        """From now on only `frames` is kept: h2 knows nothing of streams that were injected."""
        self.h2.receive_data = lambda _: ()

    def sync(self):
        """Returns once the server has read all that was sent."""
        token, seen = struct.pack(">Q", len(self.frames)), len(self.frames)
        self.h2.ping(token)
        self.wait(lambda: any(getattr(f, "opaque_data", b"") == token for f in self.frames[seen:]))

    def seen(self, kind):
        return [frame for frame in self.frames if isinstance(frame, kind)]

    def pings(self):
        return [frame for frame in self.seen(wire.PingFrame) if "ACK" not in frame.flags]

    def last_words(self):
        """The last GOAWAY, once the server has closed the connection."""
        self.wait(lambda: self.is_closed)
        return self.seen(wire.GoAwayFrame)[-1]

    def wait(self, condition):
        while not condition():
            assert not self.is_closed, f"the connection closed after {self.frames[-3:]}"
            self.read()

    def read(self, size=MIB):
        try:
            self.flush()
            data = self.socket.recv(size)
        except ConnectionError:
            data = b""
        self.is_closed = not data
        frames, self._unread = cut_frames(self._unread + data)
        for frame in frames:
            self.frames.append(frame)
            # After a GOAWAY, h2 would refuse the answers that are still due.
            is_kept_back = isinstance(frame, wire.PingFrame) and not self.answers_pings
            if not (is_kept_back or isinstance(frame, wire.GoAwayFrame)):
                for event in self.h2.receive_data(frame.serialize()):
                    self._note(event)

    def _connect(self, server, receive_bytes):
        connection = socket.socket()
        connection.settimeout(TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        connection.connect(("127.0.0.1", server.ports["grpc"]))
        return connection

    def _note(self, event):
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                self.answers[event.stream_id].headers.update(event.headers)
            case h2.events.DataReceived():
                self.answers[event.stream_id].data += event.data
                if self.is_generous:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                self.answers[event.stream_id].is_over = True
            case h2.events.StreamReset():
                answer = self.answers[event.stream_id]
                answer.is_over, answer.reset = True, event.error_code
