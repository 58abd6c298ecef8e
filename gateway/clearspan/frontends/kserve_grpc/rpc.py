"""One gRPC call on an HTTP/2 stream: its messages, its deadline and its status."""

import asyncio
import re
from time import monotonic_ns

from ngh2 import ErrorCode

from clearspan_engines.findings.finding import Fault, Finding

from ...tracing.recorder import internal_error
from ...tracing.records import Record
from ...transport.grpc.reader import Inbox, Message
from ...transport.grpc.writer import GzipOutbox, Outbox
from ...transport.http2.session import HeaderFields
from ...transport.http2.streams import Http2Stream
from ...transport.refusals import half_sent, malformed
from ..admission import Reservation
from ..compression import CODINGS
from ..exchange import FrontendContext
from . import messages, status

Metadata = dict[bytes, bytes]

_GZIP_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}
_TIMEOUT = re.compile(rb"(\d{1,18})([HMSmun])")
_UNIT_NS = {b"H": 3600 * 10**9, b"M": 60 * 10**9, b"S": 10**9, b"m": 10**6, b"u": 1000, b"n": 1}
_MAX_TIMEOUT_NS = 10**17  # three years
# The client's clock runs out first, and its cancellation may beat the server's timer.
_DEADLINE_SLACK_NS = 50_000_000
_MESSAGES_PER_TURN = 100  # of the loop: one window can hold 200,000


class Rpc:
    """A subclass is given each message, and ends the call with `end` or `fail`."""

    is_unary = True

    def __init__(self, context: FrontendContext, stream: Http2Stream, metadata: Metadata) -> None:
        self.context = context
        self.metadata = metadata
        self.is_over = False  # it has its status
        self.deadline_ns = 0
        self._stream = stream
        self._inbox = Inbox(context.settings.max_request_bytes)
        self._arriving: Reservation | None = None
        self._is_reading = True
        self._is_in_read = self._has_input_ended = False
        self._progress = 0  # counts what arrives and what leaves
        self._quiet_since: tuple[int, float] | None = None
        level = _GZIP_LEVELS[context.settings.grpc_infer_response_compression_level]
        if level and b"gzip" in metadata.get(b"grpc-accept-encoding", b""):
            self.outbox: Outbox = GzipOutbox(stream, level)
        else:
            self.outbox = Outbox(stream)
        self._timer: asyncio.TimerHandle | None = None
        if timeout := _TIMEOUT.fullmatch(metadata.get(b"grpc-timeout", b"")):
            left_ns = min(int(timeout[1]) * _UNIT_NS[timeout[2]], _MAX_TIMEOUT_NS)
            self.deadline_ns = monotonic_ns() + left_ns
            # The loop rounds to milliseconds, perhaps down.
            self._timer = asyncio.get_running_loop().call_later(left_ns / 1e9 + 1e-3, self._expire)

    def begin(self) -> None:
        """The call has been let in."""

    def refuse(self, finding: Finding) -> None:
        """End the call for a fault in what the client sent, or did not send."""
        self.fail(finding, None)

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        """With the reservation that it was charged to, if it came in parts."""
        raise NotImplementedError

    def _refuse_message(self, finding: Finding, model: str, request_id: str) -> None:
        """There is no room for the message that is arriving, so it is being dropped."""
        self.refuse(finding)

    def _input_ended(self) -> None:
        self.refuse(malformed("the call ended without a message", "send one").finding)

    def _abandon(self, why: str, code: str) -> None:
        """Nobody is waiting for the answer any more."""
        raise NotImplementedError

    def _must_be_read(self) -> bool:
        """Whether a client that reads nothing more should lose the call, after a while."""
        return bool(self._stream.trailers)

    def end(self, trailers: HeaderFields) -> None:
        if not self.is_over:
            self._stop()
            self.outbox.end(trailers)

    def fail(self, finding: Finding, record: Record | None) -> None:
        self.end(status.failure(finding, record, self.context.errors))

    def set_reading(self, is_reading: bool) -> None:
        """While it is not reading, flow control holds the client back.

        The window is open for all of a message that has begun, so that one is still read.
        """
        if is_reading != self._is_reading:
            self._is_reading = is_reading
            self._read()

    def received(self, data: bytes, is_last: bool) -> None:
        if data and (self._is_in_read or not self._wants_data()):
            self._stream.hold_back()
        # What follows the one message of a unary call is dropped.
        if not self.is_over and (self._is_reading or not self.is_unary):
            self._progress += len(data)
            self._has_input_ended = is_last
            self._inbox.add(data)
            self._read()

    def sent(self) -> None:
        self._progress += 1

    def closed(self, why: str) -> None:
        was_over = self.is_over
        self._stop()
        self.outbox.discard()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if was_over:
            return
        if self.deadline_ns and self.deadline_ns - monotonic_ns() < _DEADLINE_SLACK_NS:
            self._abandon("its deadline passed", "DEADLINE_EXCEEDED")
        else:
            self._abandon(why, "CANCELLED")

    def check(self, now: float, limit_secs: float) -> None:
        stream = self._stream
        # Trailers with nothing ahead of them wait only if the client keeps its window shut.
        is_unread = self._must_be_read() or bool(stream.trailers and not stream.unsent_bytes)
        is_half_sent = self._wants_data() and (self.is_unary or not self._inbox.is_between_messages)
        progress = self._progress
        if self._stream.is_queued:  # it waits its turn, so it is read as long as its connection is
            progress += self._stream.owner.sent_bytes
        if not (is_unread or is_half_sent):
            self._quiet_since = None
        elif self._quiet_since is None or self._quiet_since[0] != progress:
            self._quiet_since = (progress, now)
        elif now - self._quiet_since[1] < limit_secs:
            pass
        elif is_unread:
            self._stream.reset(ErrorCode.CANCEL, "its answer was not read")
        else:
            self._quiet_since = None
            self.refuse(half_sent("the call's message stopped arriving", limit_secs))

    def _wants_data(self) -> bool:
        return (self._is_reading or self._inbox.missing_bytes > 0) and not self.is_over

    def _read(self) -> None:
        if not self._is_in_read:  # a subclass may resume it from within `_accept`
            self._read_some()

    def _read_some(self) -> None:
        self._is_in_read = True
        try:
            for _ in range(_MESSAGES_PER_TURN):
                if not self._wants_data():
                    break
                if (message := self._inbox.take()) is None:
                    self._await_more()
                    break
                if message.is_compressed:
                    _check_coding(self.metadata.get(b"grpc-encoding", b"identity"))
                reservation, self._arriving = self._arriving, None
                self._progress += 1
                if self.is_unary:
                    self._is_reading = False
                self._accept(message, reservation)
            else:
                asyncio.get_running_loop().call_soon(self._read_some)
                return
        except Fault as fault:
            self.refuse(fault.finding)
        except Exception as error:
            self.refuse(internal_error(error))
        self._is_in_read = False

    def _await_more(self) -> None:
        inbox = self._inbox
        if self._has_input_ended:
            if not inbox.is_between_messages:
                raise malformed("the call ended in the middle of a message", "send all of it")
            self._is_reading = False
            self._input_ended()
            return
        if inbox.held_bytes > messages.NAMES_BYTES:
            if self._arriving is None:
                model, _ = messages.leading_names(inbox.beginning(messages.NAMES_BYTES))
                self._arriving = Reservation(self.context.budget, model)
            try:
                self._arriving.grow(self._arriving.model, inbox.held_bytes)
            except Fault as fault:
                names = messages.leading_names(inbox.beginning(messages.NAMES_BYTES))
                self._drop_arriving()
                self._refuse_message(fault.finding, *names)
        if not self.is_over:
            self._stream.expect(inbox.missing_bytes)

    def _drop_arriving(self) -> None:
        self._inbox.drop()
        if self._arriving is not None:
            self._arriving.release()
            self._arriving = None

    def _expire(self) -> None:
        if self.is_over or self._stream.unsent_bytes:  # trailers would wait behind what is unread
            self._stream.reset(ErrorCode.CANCEL, "its deadline passed")
        else:
            self.end(status.DEADLINE_EXCEEDED)
            self._abandon("its deadline passed", "DEADLINE_EXCEEDED")

    def _stop(self) -> None:
        self.is_over, self._is_reading = True, False
        self._drop_arriving()


def _check_coding(coding: bytes) -> None:
    if coding not in CODINGS:
        problem = "the message is compressed, but grpc-encoding is not gzip or deflate"
        fault = malformed(problem, "use one of those")
        if coding != b"identity":
            fault.finding.status = "UNSUPPORTED"
        raise fault
