"""Collects a request's body as it arrives, within the limit on its size."""

from collections.abc import Sequence
from typing import Protocol

from clearspan_engines.findings.finding import Fault

from ..refusals import too_large
from .heads import Headers

Body = Sequence[bytes | memoryview]
Chunks = list[bytes | bytearray]

# Smaller chunks are joined, because apart each would take far more memory than it is charged.
_SMALL_CHUNK_BYTES = 1024


class BodyAccount(Protocol):
    """Where the application counts the memory that a request's body takes."""

    def hold(self, size: int) -> None:
        """Count the body as having `size` bytes so far. Raises Fault if there is no room."""

    def release(self) -> None:
        """Stop counting the body."""


class BodyBuffer:
    """Collects a body, and counts its bytes against the account as they arrive.

    A declared length reserves nothing. It can only get the request refused early.
    """

    __slots__ = ("_account", "_max_bytes", "chunks", "refusal", "size")

    def __init__(
        self, max_bytes: int, account: BodyAccount, headers: Headers, refusal: Fault | None
    ) -> None:
        self._max_bytes = max_bytes
        self._account = account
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
            self._account.hold(self.size)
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
        """Keep the refusal for the request's turn, and drop what has arrived."""
        self.refusal = fault.with_traceback(None)
        self.chunks.clear()
        self._account.release()

    def _too_large(self) -> Fault:
        problem = "the request's body is larger than {} bytes"
        return too_large(problem, "--max-request-bytes", self._max_bytes)
