"""Unpacks the bodies of requests, and compresses those of responses."""

from isal import isal_zlib

from ...settings import Settings
from ...transport.http1.body import Body, Chunks
from ...transport.http1.heads import Headers
from ...transport.refusals import malformed
from ..compression import CODINGS, decompress
from ..offload import INLINE_COPY_BYTES, leave_loop

_GZIP_HEADER = 16


def unpack(chunks: Chunks, headers: Headers, settings: Settings) -> bytes:
    """Join and decompress a body. This empties `chunks`, so that a large one is not held twice.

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
    """Pick the supported coding that an Accept-Encoding header prefers, or None for identity."""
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
    # Many clients ask for gzip by default, and zlib takes three times as long as ISA-L.
    wbits = isal_zlib.MAX_WBITS | (_GZIP_HEADER if coding == b"gzip" else 0)
    return isal_zlib.compress(b"".join(body), 1, wbits)
