"""Request and response bodies: size limits and compression."""

import gzip
import zlib

from clearspan_engines.contract.catalogue.requests import REQUEST_TOO_LARGE
from clearspan_engines.contract.findings import Fault

from ...settings import Settings
from ..errors import malformed
from .connection import Body, Headers

_STEP_BYTES = 4 << 20


class BodyBuffer:
    """Counts bytes as they arrive, and never trusts a declared length."""

    __slots__ = ("_chunks", "_settings", "refusal", "size")

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chunks: list[bytes] = []
        self.size = 0
        self.refusal: Fault | None = None

    def feed(self, chunk: bytes) -> bool:
        """Returns True once the body is refused."""
        self.size += len(chunk)
        self._chunks.append(chunk)
        if self.size > (limit := self._settings.max_request_bytes):
            self.refuse(_too_large("is larger than", "--max-request-bytes", limit))
        return self.refusal is not None

    def refuse(self, fault: Fault) -> None:
        self.refusal = fault
        self._chunks.clear()

    def take(self, headers: Headers) -> bytes:
        """The whole body, unpacked. Raises Fault."""
        if self.refusal is not None:
            raise self.refusal
        body = b"".join(self._chunks)
        self._chunks.clear()
        coding = headers.get(b"content-encoding")
        if coding is None or (coding := coding.strip().lower()) == b"identity":
            return body
        name = coding[:40].decode(errors="replace")
        if coding not in (b"gzip", b"x-gzip", b"deflate"):
            raise malformed(f"the Content-Encoding `{name}` is unknown", "use gzip or deflate")
        try:
            return _decompress(body, self._settings.max_decompressed_bytes)
        except zlib.error as error:
            hint = "compress it, or leave out Content-Encoding"
            raise malformed(f"the body is not whole {name} data: {error}", hint) from None


def _decompress(body: bytes, limit: int) -> bytes:
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # tells gzip from zlib by the header
    parts, size = [], 0
    while not unpacker.eof:
        parts.append(unpacker.decompress(body, _STEP_BYTES))
        body = unpacker.unconsumed_tail
        size += len(parts[-1])
        if size > limit:
            raise _too_large("unpacks to more than", "--max-decompressed-bytes", limit)
        if not parts[-1] and not unpacker.eof:
            raise zlib.error("it ends early")
    if unpacker.unused_data:
        raise zlib.error("other bytes follow it")
    return b"".join(parts)


def _too_large(verb: str, flag: str, limit: int) -> Fault:
    message = f"the request's body {verb} {limit} bytes, the value of {flag}"
    return Fault(
        REQUEST_TOO_LARGE(message, f"send less, or raise {flag}", setting=flag, limit=limit)
    )


def choose_coding(accepted: bytes) -> bytes | None:
    """The coding that an Accept-Encoding header likes best, of those that we have."""
    best, best_weight = None, 0.0
    for item in accepted.lower().split(b","):
        coding, _, weight_text = (part.strip() for part in item.partition(b";"))
        try:
            weight = float(weight_text.removeprefix(b"q=") or 1)
        except ValueError:
            continue
        if coding in (b"gzip", b"deflate", b"identity") and weight > best_weight:
            best, best_weight = coding, weight
    return None if best == b"identity" else best


def compress(body: Body, coding: bytes) -> bytes:
    data = b"".join(body)
    return gzip.compress(data, 1, mtime=0) if coding == b"gzip" else zlib.compress(data, 1)
