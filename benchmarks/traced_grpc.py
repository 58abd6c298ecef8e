"""A gRPC load generator that sends a new traceparent with each call, which h2load cannot do.

Its frames are encoded once, and it reads only the frame headers of what comes back, so it stays
well ahead of the server.
"""

import os
import selectors
import socket
import struct
import time

import hpack

FRAME_HEADER = struct.Struct(">IBI")  # The length and the type share the first number.
DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8
END_STREAM = ACK = 1
END_HEADERS = 4
CONNECTIONS = 4
# This is an HPACK literal that enters no table, with room for the two ids.
TRACEPARENT = b"\0\x0btraceparent\x3700-%b-%b-01"


def frame(kind, flags, stream, payload=b""):
    return FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


class Caller:
    """One connection, which starts a call for each one that ends."""

    def __init__(self, port, path, body):
        self.socket = socket.create_connection(("127.0.0.1", port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + frame(SETTINGS, 0, 0)
            + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 2**31 - 2**16))
        )
        fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        encoder = hpack.Encoder()
        self._block, self._later_block = encoder.encode(fields), encoder.encode(fields)
        self._body, self._stream, self._unread = body, 1, b""

    def start_calls(self, count):
        frames = []
        for _ in range(count):
            ids = os.urandom(24).hex().encode()
            block = self._block + TRACEPARENT % (ids[:32], ids[32:])
            frames.append(frame(HEADERS, END_HEADERS, self._stream, block))
            frames.append(frame(DATA, END_STREAM, self._stream, self._body))
            self._block, self._stream = self._later_block, self._stream + 2
        self.socket.sendall(b"".join(frames))

    def read(self):
        """Returns the number of calls that have ended."""
        if not (arrived := self.socket.recv(1 << 20)):
            raise ConnectionError("the server closed the connection")
        data, at, ended = self._unread + arrived, 0, 0
        while at + FRAME_HEADER.size <= len(data):
            first, flags, _ = FRAME_HEADER.unpack_from(data, at)
            kind, stop = first & 0xFF, at + FRAME_HEADER.size + (first >> 8)
            if stop > len(data):
                break
            if kind == SETTINGS and not flags & ACK:
                self.socket.sendall(frame(SETTINGS, ACK, 0))
            ended += kind == HEADERS and flags & END_STREAM
            at = stop
        self._unread = data[at:]
        return ended


def call_for(seconds, port, path, body, clients):
    """Keeps `clients` calls open, and returns how many ended in the time."""
    callers = [Caller(port, path, body) for _ in range(CONNECTIONS)]
    done, deadline = 0, time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for caller in callers:
            selector.register(caller.socket, selectors.EVENT_READ, caller)
            caller.start_calls(clients // CONNECTIONS)
        while time.monotonic() < deadline:
            for key, _ in selector.select(0.1):
                done += (ended := key.data.read())
                key.data.start_calls(ended)
    for caller in callers:
        caller.socket.close()
    return done
