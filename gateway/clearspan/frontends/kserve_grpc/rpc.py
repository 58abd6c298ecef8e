"""One gRPC call on an HTTP/2 stream: its messages, its deadline and its status.

The stream calls `received`, `sent`, `closed` and `check`. `Rpc` cuts the request into messages,
charges one that is still arriving to its model's budget, and passes each whole one to the
subclass's `_accept`. The subclass answers through `outbox`, and finishes with `end` or `fail`. If
the client goes away first, or its deadline passes, the subclass is told through `_abandon`.
"""

import asyncio
import re
from time import monotonic_ns

from clearspan_engines.findings.finding import Fault, Finding

from ...tracing.recorder import internal_error
from ...tracing.records import Record
from ...transport.grpc.reader import Inbox, Message
from ...transport.grpc.writer import GzipOutbox, Outbox
from ...transport.http2.session import ErrorCode, HeaderFields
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
_MAX_TIMEOUT_NS = 10**17  # This is three years.
# The client's clock runs out first, and its cancellation may beat the server's timer.
_DEADLINE_SLACK_NS = 50_000_000
# One window can hold 200,000 empty messages, so the event loop gets a turn after this many.
_MESSAGES_PER_TURN = 100


class Rpc:
    """The base of every gRPC method. A subclass is given each message, and ends the call."""

    is_unary = True

    def __init__(self, context: FrontendContext, stream: Http2Stream, metadata: Metadata) -> None:
        self.context = context
        self.metadata = metadata
        self.is_over = False  # The call has been given its status, or its stream has closed.
        self.deadline_ns = 0
        self._stream = stream
        self._inbox = Inbox(context.settings.max_request_bytes)
        self._arriving: Reservation | None = None
        self._is_reading = True
        self._is_in_read = self._has_input_ended = False
        self._progress = 0  # This grows whenever anything arrives or leaves.
        self._quiet_since: tuple[int, float] | None = None
        level = _GZIP_LEVELS[context.settings.grpc_infer_response_compression_level]
        if level and b"gzip" in metadata.get(b"grpc-accept-encoding", b""):
            self.outbox: Outbox = GzipOutbox(stream, level)
        else:
            self.outbox = Outbox(stream)
        self._timer: asyncio.TimerHandle | None = None
        if (given := metadata.get(b"grpc-timeout")) and (timeout := _TIMEOUT.fullmatch(given)):
            left_ns = min(int(timeout[1]) * _UNIT_NS[timeout[2]], _MAX_TIMEOUT_NS)
            self.deadline_ns = monotonic_ns() + left_ns
            # The loop rounds to milliseconds, perhaps down.
            self._timer = asyncio.get_running_loop().call_later(left_ns / 1e9 + 1e-3, self._expire)

    def begin(self) -> None:
        """Start the call, once the listener has checked its metadata and let it in."""

    def refuse(self, finding: Finding) -> None:
        """End the call for a fault in what the client sent, or did not send."""
        self.fail(finding, None)

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        """Handle a whole message. If it came in parts, `reservation` already counts its bytes."""
        raise NotImplementedError

    def _refuse_message(self, finding: Finding, model: str, request_id: str) -> None:
        """Report a message that is dropped while it arrives, because the budget has no room."""
        self.refuse(finding)

    def _input_ended(self) -> None:
        """Handle the end of the client's messages. A unary call hears this only if it had none."""
        self.refuse(malformed("the call ended without a message", "send one").finding)

    def _abandon(self, why: str, code: str) -> None:
        """Cancel the call's work, because nobody is waiting for the answer any more."""
        raise NotImplementedError

    def _must_be_read(self) -> bool:
        """Whether a client that reads nothing more should lose the call, after a while."""
        return bool(self._stream.trailers)

    def end(self, trailers: HeaderFields) -> None:
        """Send the status after any queued messages. Only the first status counts."""
        if not self.is_over:
            self._stop()
            self.outbox.end(trailers)

    def fail(self, finding: Finding, record: Record | None) -> None:
        self.end(status.failure(finding, record, self.context.errors))

    def set_reading(self, is_reading: bool) -> None:
        """Pause or resume the delivery of messages. While paused, the client is held back.

        The window is open for all of a message that has begun, so that one is still read.
        """
        if is_reading != self._is_reading:
            self._is_reading = is_reading
            self._read()

    def received(self, data: bytes, is_last: bool) -> None:
        if data and not is_last and (self._is_in_read or not self._wants_data()):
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
        self.outbox.discard()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.is_over:
            return
        self._stop()
        if self.deadline_ns and self.deadline_ns - monotonic_ns() < _DEADLINE_SLACK_NS:
            self._abandon("its deadline passed", "DEADLINE_EXCEEDED")
        else:
            self._abandon(why, "CANCELLED")

    def check(self, now: float, limit_secs: float) -> None:
        """End the call if it has been half sent, or unread, without progress for `limit_secs`."""
        stream = self._stream
        # Trailers with nothing ahead of them wait only if the client keeps its window shut.
        is_shut_out = bool(stream.trailers) and not (stream.unsent_bytes or stream.is_queued)
        is_unread = self._must_be_read() or is_shut_out
        is_half_sent = self._wants_data() and (self.is_unary or not self._inbox.is_between_messages)
        progress = self._progress
        # A stream that waits for its turn counts as being read for as long as its connection is.
        if stream.is_queued:
            progress += stream.owner.sent_bytes
        if not (is_unread or is_half_sent):
            self._quiet_since = None
        elif self._quiet_since is None or self._quiet_since[0] != progress:
            self._quiet_since = (progress, now)
        elif now - self._quiet_since[1] < limit_secs:
            pass
        elif is_unread:
            stream.reset(ErrorCode.CANCEL, "its answer was not read")
        else:
            self._quiet_since = None
            self.refuse(half_sent("the call's message stopped arriving", limit_secs))

    def _wants_data(self) -> bool:
        return (self._is_reading or self._inbox.missing_bytes > 0) and not self.is_over

    def _read(self) -> None:
        if not self._is_in_read:  # A subclass may resume reading from within `_accept`.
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
                if self.is_unary:
                    break
            else:
                asyncio.get_running_loop().call_soon(self._read_some)
                return
        except Fault as fault:
            self.refuse(fault.finding)
        except Exception as error:
            self.refuse(internal_error(error))
        self._is_in_read = False

    def _await_more(self) -> None:
        """Charge the unfinished message to the budget, and ask the client for the rest."""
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
                self._arriving.hold(inbox.held_bytes)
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
        # Trailers would wait behind whatever the client has not read, so that takes a reset.
        if self.is_over or self._stream.unsent_bytes:
            self._stream.reset(ErrorCode.CANCEL, "its deadline passed")
        else:
            self.end(status.DEADLINE_EXCEEDED)
            self._abandon("its deadline passed", "DEADLINE_EXCEEDED")

    def _stop(self) -> None:
        self.is_over, self._is_reading = True, False
        self._drop_arriving()


def _check_coding(coding: bytes) -> None:
    """Raise Fault unless a compressed message's grpc-encoding is one that we can read."""
    if coding not in CODINGS:
        problem = "the message is compressed, but grpc-encoding is not gzip or deflate"
        fault = malformed(problem, "use one of those")
        raise fault if coding == b"identity" else Fault(fault.finding.with_status("UNSUPPORTED"))
