"""Gives the requests of one front-end process to the scheduler's core, and sends the responses."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Frame, Response
from clearspan_engines.protocol.shared_memory import MIN_BLOCK_BYTES
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ...core import LocalCore
from ...frontends.admission import Budget, Reservation
from ...tracing.recorder import Recorder, internal_error
from ...tracing.records import Record
from . import messages
from .lending import BlockLender
from .link import ProcessLink
from .mirror import MirrorSource
from .pings import PingTracker

# A front end may learn these after it has announced a record, from the request's body.
_LATE_FIELDS = ("model", "request_id", "client")
# A front end's streams are paused when it falls behind by this many bytes of large responses.
_MAX_UNSEEN_BYTES = 32 << 20


@dataclass(frozen=True)
class SchedulerParts:
    """The scheduler's objects that every `CoreServer` shares."""

    core: LocalCore
    recorder: Recorder
    budget: Budget
    mirror: MirrorSource


class _BorrowedReservation(Reservation):
    """Stands for a front end's reservation, whose `size` that process has counted already."""

    def release(self) -> None:
        while self.slot_waits:
            self.end_slot_wait()
        self.size = 0
        super().release()


class _RelayedCall:
    """Sends one request's responses to its front end.

    The request's gRPC stream is in that other process, so this also acts as the `SharedStream`
    of its reservation.
    """

    __slots__ = (
        "_link",
        "_owner",
        "_stream_id",
        "_wants_steps",
        "is_paused",
        "is_streaming",
        "is_submitting",
        "record",
        "reservation",
    )

    def __init__(
        self, owner: "CoreServer", message: messages.SubmitCall, reservation: Reservation
    ) -> None:
        self._owner, self._link = owner, owner.link
        self._stream_id, self._wants_steps = message.stream_id, message.wants_steps
        self.record, self.is_streaming = message.request.record, message.request.streaming
        self.reservation = reservation
        self.is_submitting, self.is_paused = True, False

    def respond(self, response: Response) -> None:
        outputs, record, loans = response.outputs, self.record, None
        for tensor in outputs or ():
            if len(tensor.data) >= MIN_BLOCK_BYTES:
                outputs, loans = self._owner.lender.outbound(outputs or [])
                break
        self._link.send(
            messages.CallResponse(
                record.span_id,
                outputs,
                loans,
                response.error,
                response.final,
                response.parameters,
                self.is_submitting,
                record.steps if self._wants_steps else None,
            )
        )
        # A final response is not counted here, because the byte budget already counts it.
        if loans is not None and not response.final:
            self._owner.count_unseen(total_bytes(response.outputs or []))

    def is_reader_behind(self) -> bool:
        return self._stream_id in self._owner.streams_behind

    def count_slot_wait(self, model: str, size: int) -> None:
        self._link.send(messages.SlotWaitChanged(self.record.span_id, size > 0))


class CoreServer:
    """Runs the requests that one front end's `CoreClient` sends, and sends back the responses."""

    def __init__(
        self, link: ProcessLink, lender: BlockLender, pings: PingTracker, parts: SchedulerParts
    ) -> None:
        self.link, self.lender = link, lender
        self.streams_behind: frozenset[int] = frozenset()
        self._core, self._recorder = parts.core, parts.recorder
        self._budget, self._mirror = parts.budget, parts.mirror
        self._announced: dict[str, Record] = {}
        self._calls: dict[str, _RelayedCall] = {}
        self._pings = pings
        # Each entry has the size of a large response, and the number of the ping that follows it.
        self._unseen: deque[tuple[int, int]] = deque()
        self._unseen_bytes = 0
        self._is_behind = False
        pings.has_work, pings.on_answer = lambda: len(self) > 0, self._on_seen
        link.on_congestion, link.substitute = self._update_pauses, self._substitute
        link.handlers |= {
            messages.Announce: self._on_announce,
            messages.AwaitLoad: self._on_load,
            messages.SubmitCall: self._on_submit,
            messages.CancelCall: lambda message: self._core.cancel(message.span_id, message.reason),
            messages.PauseCall: self._on_pause,
            messages.EndCall: self._on_end,
            messages.ReportFinding: self._on_finding,
            messages.RoomChanged: self._on_room,
        }

    def __len__(self) -> int:
        """Count the open requests."""
        return len(self._announced) + len(self._calls)

    def end_all(self, reason: Finding) -> None:
        """End the requests of a process that has gone."""
        for span_id in [*self._announced, *self._calls]:
            is_http = self._recorder.running[span_id].kind == "http"
            self._core.cancel(span_id, reason)
            self._on_end(messages.EndCall(span_id, "503" if is_http else "UNAVAILABLE", reason))

    def count_unseen(self, size: int) -> None:
        """Count a response that travels in shared memory, and so can never fill the socket."""
        self._unseen.append((size, self._pings.ping()))
        self._unseen_bytes += size
        self._update_pauses()

    def _on_seen(self, ping: int) -> None:
        while self._unseen and self._unseen[0][1] <= ping:
            self._unseen_bytes -= self._unseen.popleft()[0]
        self._update_pauses()

    def _on_announce(self, message: messages.Announce) -> None:
        self._pings.watch()
        record = message.record
        if known := self._announced.get(record.span_id):
            _update(known, record)
        else:
            self._announced[record.span_id] = self._recorder.running[record.span_id] = record

    def _on_load(self, message: messages.AwaitLoad) -> None:
        def answer(refusal: Finding | None) -> None:
            self._mirror.publish()
            self.link.send(messages.LoadEnded(message.span_id, refusal))

        self._core.load(self._announced[message.span_id], answer)

    def _on_submit(self, message: messages.SubmitCall) -> None:
        self._pings.watch()
        request = message.request
        span_id = request.record.span_id
        if self._announced and (known := self._announced.pop(span_id, None)):
            request.record = _update(known, request.record)
        else:
            self._recorder.running[span_id] = request.record
        reservation = _BorrowedReservation(self._budget, request.model, message.reserved_bytes)
        call = self._calls[span_id] = _RelayedCall(self, message, reservation)
        if message.stream_id:
            reservation.stream = call
        if self._core.must_load(request.model):  # It was unloaded while the request was on its way.
            self._core.load(request.record, partial(self._start, call, message))
        else:
            self._start(call, message, None)

    def _start(
        self, call: _RelayedCall, message: messages.SubmitCall, refusal: Finding | None
    ) -> None:
        """Submit a request to the core. `refusal` says why its model could not be loaded."""
        request, mirror = message.request, self._mirror
        span_id = request.record.span_id
        try:
            if refusal is not None:
                raise Fault(refusal)
            if mirror.changed or message.generation != mirror.generation:
                mirror.publish()
                version = self._core.describe(request.model, request.version).version
                self.link.send(messages.Rerouted(span_id, version))
            self._core.submit(request, call, call.reservation)
        except Exception as error:
            finding = error.finding if isinstance(error, Fault) else internal_error(error)
            self._core.cancel(span_id, finding)
            call.respond(Response(0, None, finding))
        call.is_submitting = False
        if call.is_paused or (self._is_behind and call.is_streaming):
            self._core.pause(span_id, True)

    def _on_pause(self, message: messages.PauseCall) -> None:
        if call := self._calls.get(message.span_id):
            call.is_paused = message.paused
            self._core.pause(message.span_id, message.paused or self._is_behind)

    def _update_pauses(self) -> None:
        """Pause the streams while the front end is behind, or their responses would pile up."""
        limit = _MAX_UNSEEN_BYTES // 2 if self._is_behind else _MAX_UNSEEN_BYTES
        is_behind = self.link.is_congested or self._unseen_bytes > limit
        if is_behind != self._is_behind:
            self._is_behind = is_behind
            for span_id, call in list(self._calls.items()):
                if call.is_streaming:
                    self._core.pause(span_id, call.is_paused or self._is_behind)

    def _substitute(self, message: Frame, error: Exception) -> Frame | None:
        """Fail the request of a response that cannot be sent, or its client would wait for ever."""
        if not isinstance(message, messages.CallResponse):
            return None
        finding, outputs = internal_error(error), message.outputs or []
        self._core.cancel(message.span_id, finding)
        self.link.take_back(outputs)
        # The loans must stay, because their descriptors have been sent.
        empty = [Tensor("", "", (), b"") for _ in outputs]
        return messages.CallResponse(
            message.span_id, empty, message.loans, finding, True, None, False, None
        )

    def _on_end(self, message: messages.EndCall) -> None:
        if call := self._calls.pop(message.span_id, None):
            call.reservation.release()
            self._core.end(call.record, message.status, message.error)
        else:
            self._core.end(self._announced.pop(message.span_id), message.status, message.error)

    def _on_finding(self, message: messages.ReportFinding) -> None:
        if record := self._recorder.running.get(message.span_id):
            self._core.warn(message.finding, record)
        else:
            self._core.report(message.finding)

    def _on_room(self, message: messages.RoomChanged) -> None:
        self.streams_behind = message.streams_behind
        self._budget.resume_queues()


def _update(known: Record, newer: Record) -> Record:
    for name in _LATE_FIELDS:
        setattr(known, name, getattr(newer, name))
    return known
