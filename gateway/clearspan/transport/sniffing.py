"""Recognises a client's protocol from the first bytes that it sends."""

import re
from typing import Literal, NamedTuple

# "http2" may be gRPC or not, which only a request shows. "unknown" is whatever TLS hides.
WireProtocol = Literal["http1", "http2", "grpc", "unknown"]

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM"
_REQUEST_LINE = re.compile(rb"[A-Z]{3,7} (\S{1,2048}) HTTP/1\.")
_CLIENT_HELLO = re.compile(rb"\x16\x03[\x00-\x04]..\x01", re.DOTALL)
# gRPC's clients offer only HTTP/2 in the ALPN extension, where others offer HTTP/1.1 as well.
_GRPC_ALPN = re.compile(rb"\x00\x10\x00(?:\x05\x00\x03|\x0e\x00\x0c\x08grpc-exp)\x02h2")
_MAX_HELLO_BYTES = 4096


class Greeting(NamedTuple):
    """What a client turned out to speak. `target` is the URL of an HTTP request."""

    protocol: WireProtocol
    uses_tls: bool = False
    target: bytes = b""


def sniff(data: bytes) -> Greeting | None:
    """Name the protocol that begins with these bytes, or return None if they do not prove one."""
    if line := _REQUEST_LINE.match(data):
        return Greeting("http1", target=line[1])
    if data.startswith(_HTTP2_PREFACE):
        return Greeting("http2")
    if _CLIENT_HELLO.match(data):
        is_grpc = _GRPC_ALPN.search(data, 0, _MAX_HELLO_BYTES)
        return Greeting("grpc" if is_grpc else "unknown", uses_tls=True)
    return None
