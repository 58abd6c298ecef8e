"""gRPC server reflection, with which a client such as grpcurl needs no .proto file.

The call is a stream with one response for each request. Its two versions are the same on the wire.
"""

import asyncio
from collections.abc import Callable
from functools import cache

from clearspan_engines.findings.catalogue.requests import SERVER_STOPPING
from clearspan_engines.findings.finding import Finding

from ...transport.grpc.reader import MAX_SMALL_BYTES, Message
from ...transport.http2.streams import Http2Stream
from ...transport.refusals import malformed
from ..admission import Reservation
from ..compression import peek
from ..exchange import FrontendContext
from . import messages, status
from .rpc import Metadata, Rpc

ROUTES = [
    f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ("v1", "v1alpha")
]


class ServerReflectionInfo(Rpc):
    """One reflection call.

    A request of a few bytes may be answered with whole files. So the next one is read only once the
    last response has left, and a call never holds more than one.
    """

    is_unary = False

    def __init__(
        self,
        open_calls: set["ServerReflectionInfo"],
        context: FrontendContext,
        stream: Http2Stream,
        metadata: Metadata,
    ) -> None:
        super().__init__(context, stream, metadata)
        self._open_calls = open_calls

    def begin(self) -> None:
        self._inbox.small_call = "a reflection request"
        self._open_calls.add(self)
        self.outbox.open()  # Some clients wait for the response's headers before they send.
        if self.context.state.is_draining:
            self.drain()

    def drain(self) -> None:
        """End the call at once, since clients keep it open and it has no work to finish."""
        hint = "ask again, on a new connection"
        self.fail(SERVER_STOPPING("the server is stopping", hint), None)

    def refuse(self, finding: Finding) -> None:
        self.context.core.report(finding)
        self.fail(finding, None)

    def sent(self) -> None:
        super().sent()
        if self.outbox.count_gone():
            # Other clients get a turn first, however many requests this one has sent.
            asyncio.get_running_loop().call_soon(self.set_reading, True)

    def closed(self, why: str) -> None:
        self._open_calls.discard(self)
        super().closed(why)

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        if reservation is not None:
            reservation.release()
        unpacked = peek(bytes(message.data), MAX_SMALL_BYTES + 1) if message.is_compressed else b""
        if len(unpacked) > MAX_SMALL_BYTES:
            problem = f"a reflection request's message unpacks to more than {MAX_SMALL_BYTES} bytes"
            raise malformed(problem, "send a shorter one")
        response = _answerer()(bytes(messages.unpacked(message, self.context.settings)))
        self.set_reading(False)
        self.outbox.put([response])

    def _input_ended(self) -> None:
        self.end(status.OK)

    def _abandon(self, why: str, code: str) -> None:
        """Do nothing, because each request is answered as soon as it is read."""

    def _must_be_read(self) -> bool:
        return self._stream.unsent_bytes > 0 or super()._must_be_read()


@cache
def _answerer() -> Callable[[bytes], bytes]:
    from .descriptors import answerer  # Most servers are never asked, so start-up leaves it out.

    return answerer()
