"""Request and response bodies: size limits and compression."""

import gzip
import zlib

from clearspan_engines.contract.findings import Fault

from ...settings import Settings
from ..budget import Claim
from ..errors import malformed, too_large
from .connection import Body, Headers

_STEP_BYTES = 8 << 10  # unpacks to 8 MiB at most
_SMALL_CHUNK_BYTES = 1024  # kept apart, each would cost far more than it is charged


class BodyBuffer:
    """Counts and charges bytes as they arrive. A declared length can only bring a refusal."""

    __slots__ = ("_chunks", "_claim", "_settings", "refusal", "size")

    def __init__(self, settings: Settings, claim: Claim, headers: Headers) -> None:
        self._settings = settings
        self._claim = claim
        self._chunks: list[bytes | bytearray] = []
        self.size = 0
        self.refusal: Fault | None = None
        declared = headers.get(b"content-length", b"")
        # The parser has checked that it is a 64-bit number, but allows leading zeros.
        if len(declared) > 4 and int(declared.strip()[-20:]) > settings.max_request_bytes:
            self.refuse(self._too_large())

    def feed(self, chunk: bytes) -> bool:
        """Returns True once the body is refused."""
        if self.refusal is not None:
            return True
        self.size += len(chunk)
        try:
            if self.size > self._settings.max_request_bytes:
                raise self._too_large()
            self._claim.grow(self._claim.model, self.size)
        except Fault as fault:
            self.refuse(fault)
            return True
        chunks = self._chunks
        if not chunks or len(chunk) >= _SMALL_CHUNK_BYTES:
            chunks.append(chunk)
        elif isinstance(chunks[-1], bytearray):
            chunks[-1] += chunk
        else:
            chunks.append(bytearray(chunk))
        return False

    def refuse(self, fault: Fault) -> None:
        self.refusal = fault.with_traceback(None)
        self._chunks.clear()
        self._claim.release()

    def _too_large(self) -> Fault:
        problem = "the request's body is larger than {} bytes"
        return too_large(problem, "--max-request-bytes", self._settings.max_request_bytes)

    def take(self, headers: Headers) -> bytes:
        """The whole body, unpacked. Raises Fault."""
        if self.refusal is not None:
            raise Fault(self.refusal.finding)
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
    parts, size, view = [], 0, memoryview(body)
    for start in range(0, len(body), _STEP_BYTES):
        parts.append(unpacker.decompress(view[start : start + _STEP_BYTES]))
        size += len(parts[-1])
        if size > limit:
            problem = "the request's body unpacks to more than {} bytes"
            raise too_large(problem, "--max-decompressed-bytes", limit)
        if unpacker.unused_data:
            raise zlib.error("other bytes follow it")
    if not unpacker.eof:
        raise zlib.error("it ends early")
    return b"".join(parts)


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
