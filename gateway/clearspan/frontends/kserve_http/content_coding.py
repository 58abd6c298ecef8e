"""Request and response bodies: size limits and compression."""

import gzip
import zlib
from collections.abc import Sequence

from clearspan_engines.findings.finding import Fault

from ...settings import Settings
from ...transport.http1.heads import Headers
from ...transport.refusals import malformed, too_large
from ..admission import Reservation
from ..compression import CODINGS, decompress
from ..offload import INLINE_COPY_BYTES, leave_loop

Body = Sequence[bytes | memoryview]  # of a response
Chunks = list[bytes | bytearray]  # of a request's body

_SMALL_CHUNK_BYTES = 1024  # kept apart, each would cost far more than it is charged


class BodyBuffer:
    """Counts and charges bytes as they arrive. A declared length can only bring a refusal."""

    __slots__ = ("_max_bytes", "_reservation", "chunks", "refusal", "size")

    def __init__(
        self, settings: Settings, reservation: Reservation, headers: Headers, refusal: Fault | None
    ) -> None:
        self._max_bytes = settings.max_request_bytes
        self._reservation = reservation
        self.chunks: Chunks = []
        self.size = 0
        self.refusal = refusal
        # The parser has checked that it is a 64-bit number, but allows leading zeros.
        declared = int(headers.get(b"content-length", b"0").strip()[-20:])
        if refusal is None and declared > self._max_bytes:
            self.refuse(self._too_large())

    def feed(self, chunk: bytes) -> None:
        if self.refusal is not None:
            return
        self.size += len(chunk)
        try:
            if self.size > self._max_bytes:
                raise self._too_large()
            self._reservation.grow(self._reservation.model, self.size)
        except Fault as fault:
            self.refuse(fault)
            return
        chunks = self.chunks
        if not chunks or len(chunk) >= _SMALL_CHUNK_BYTES:
            chunks.append(chunk)
        elif isinstance(chunks[-1], bytearray):
            chunks[-1] += chunk
        else:
            chunks.append(bytearray(chunk))

    def refuse(self, fault: Fault) -> None:
        self.refusal = fault.with_traceback(None)
        self.chunks.clear()
        self._reservation.release()

    def _too_large(self) -> Fault:
        problem = "the request's body is larger than {} bytes"
        return too_large(problem, "--max-request-bytes", self._max_bytes)


def unpack(chunks: Chunks, headers: Headers, settings: Settings) -> bytes:
    """The whole body. It takes the chunks, so that a large one is not held twice.

    Raises Fault, or TooHeavyError on the event loop.
    """
    if sum(map(len, chunks)) > INLINE_COPY_BYTES:
        leave_loop()
    # The chunks become bytes first, because `join` holds the GIL while it copies a bytearray.
    chunks[:] = [b"".join(map(bytes, chunks))]
    body = _decode_content(bytes(chunks[0]), headers, settings)
    chunks.clear()
    return body


def _decode_content(body: bytes, headers: Headers, settings: Settings) -> bytes:
    coding = headers.get(b"content-encoding")
    if coding is None or (coding := coding.strip().lower()) == b"identity":
        return body
    if coding not in CODINGS:
        name = coding[:40].decode(errors="replace")
        raise malformed(f"the Content-Encoding `{name}` is unknown", "use gzip or deflate")
    limit = settings.max_decompressed_bytes
    return decompress(body, "the request's body", "--max-decompressed-bytes", limit)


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
