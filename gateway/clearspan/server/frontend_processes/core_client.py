"""The `Core` of a front-end process, which passes everything on to the scheduler.

A request's record is made here, and goes to the scheduler with the request. From then on the
scheduler's copy is the real one. A request that is still arriving at the end of a turn of the loop
is announced, so that `clearspan ps` shows it, and so that it has a trace if this process dies.
"""

from typing import cast

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import OVERLOADED
from clearspan_engines.findings.catalogue.workers import VALUE_UNENCODABLE
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Frame, Response

from ...calls import Account, AfterLoad, Receiver
from ...core import Core, Submit
from ...frontends.admission import Reservation, SharedStream
from ...frontends.exchange import Exchange
from ...tracing.ids import Parent
from ...tracing.recorder import RecordMaker, internal_error
from ...tracing.records import Kind, Record
from . import messages
from .lending import BlockBorrower
from .link import ProcessLink
from .mirror import MirroredDirectory


class _Submitted(Struct, gc=False):
    exchange: Exchange
    reservation: Reservation
    stream: SharedStream | None


class CoreClient(Core):
    """Sends the front ends' messages to a `CoreServer`, and hands its responses out."""

    def __init__(
        self,
        link: ProcessLink,
        borrower: BlockBorrower,
        directory: MirroredDirectory,
        server_name: str,
    ) -> None:
        super().__init__(directory)
        self._link, self._borrower = link, borrower
        self._mirror = directory
        self._new_record = RecordMaker(server_name).new_record
        self._unannounced: dict[str, Record] = {}
        self._submitted: dict[str, _Submitted] = {}
        self._after_loads: dict[str, AfterLoad] = {}
        # A stream's id is that of its object, which stays unique while it is held here.
        self._streams_behind: dict[int, SharedStream] = {}
        self._streams_written_to: dict[int, SharedStream] = {}
        self._has_room_changed = False
        link.before_flush, link.substitute = self._before_flush, self._substitute
        link.handlers |= {
            messages.CallResponse: self._on_response,
            messages.LoadEnded: self._on_load_ended,
            messages.Rerouted: self._on_rerouted,
            messages.SlotWaitChanged: self._on_slot_wait,
        }

    def begin(self, kind: Kind, route: str, model: str, parent: Parent | None = None) -> Record:
        record = self._new_record(kind, route, model, parent)
        self._unannounced[record.span_id] = record
        self._link.flush_soon()
        return record

    def load(self, record: Record, resume: AfterLoad) -> None:
        self._announce(record)
        self._after_loads[record.span_id] = resume
        self._link.send(messages.AwaitLoad(record.span_id))

    def submit(self, request: Submit, receiver: Receiver, account: Account) -> None:
        exchange, reservation = cast(Exchange, receiver), cast(Reservation, account)
        span_id, stream = request.record.span_id, reservation.stream
        self._unannounced.pop(span_id, None)
        self._submitted[span_id] = _Submitted(exchange, reservation, stream)
        request.inputs = self._link.outbound(request.inputs)
        stream_id = 0 if stream is None else id(stream)
        self._link.send(
            messages.SubmitCall(
                request,
                self._mirror.generation,
                reservation.size,
                stream_id,
                exchange.reads_steps(),
            )
        )

    def cancel(self, span_id: str, reason: Finding) -> None:
        if span_id in self._submitted:
            self._link.send(messages.CancelCall(span_id, reason))

    def pause(self, span_id: str, paused: bool) -> None:
        if span_id in self._submitted:
            self._link.send(messages.PauseCall(span_id, paused))

    def end(self, record: Record, status: str, error: Finding | None) -> None:
        if (submitted := self._submitted.pop(record.span_id, None)) is None:
            self._after_loads.pop(record.span_id, None)
            self._announce(record)
        elif submitted.stream is not None:  # Its end lets out the answers that waited for it.
            self._streams_written_to[id(submitted.stream)] = submitted.stream
        self._link.send(messages.EndCall(record.span_id, status, error))

    def warn(self, finding: Finding, record: Record) -> None:
        if record.span_id in self._unannounced:
            self._announce(record)
        self._link.send(messages.ReportFinding(finding, record.span_id))

    def report(self, finding: Finding) -> None:
        self._link.send(messages.ReportFinding(finding))

    def note_room(self) -> None:
        """Have the scheduler look again at the queues that wait for answers to be read."""
        self._has_room_changed = True
        self._link.flush_soon()

    def _announce(self, record: Record) -> None:
        self._unannounced.pop(record.span_id, None)
        self._link.send(messages.Announce(record))

    def _before_flush(self) -> None:
        for record in list(self._unannounced.values()):
            self._announce(record)
        if self._streams_written_to or self._has_room_changed:
            streams = self._streams_behind | self._streams_written_to
            behind = {id: stream for id, stream in streams.items() if stream.is_reader_behind()}
            if self._has_room_changed or behind.keys() != self._streams_behind.keys():
                self._link.send(messages.RoomChanged(frozenset(behind)))
            self._streams_behind, self._streams_written_to = behind, {}
            self._has_room_changed = False

    def _on_response(self, message: messages.CallResponse) -> None:
        # The loans are taken even if the request has ended, since their descriptors come in order.
        has_data = not message.loans or self._borrower.fill_in(message.outputs or [], message.loans)
        if (submitted := self._submitted.get(message.span_id)) is None:
            return
        exchange, stream = submitted.exchange, submitted.stream
        if message.steps is not None:
            exchange.record.steps = message.steps
        if not has_data:
            problem = "a front-end process has no file descriptor left for a large response"
            exchange.fail(OVERLOADED(problem, "try again shortly, or raise `ulimit -n`"))
        elif message.is_refusal and message.error is not None:
            exchange.take_refusal(message.error)
        else:
            exchange.respond(
                Response(0, message.outputs, message.error, message.final, 0, message.parameters)
            )
        if stream is not None and stream.is_reader_behind():
            self._streams_written_to[id(stream)] = stream
            self._link.flush_soon()

    def _on_load_ended(self, message: messages.LoadEnded) -> None:
        if resume := self._after_loads.pop(message.span_id, None):
            resume(message.refusal)

    def _on_rerouted(self, message: messages.Rerouted) -> None:
        if submitted := self._submitted.get(message.span_id):
            submitted.exchange.use_version(message.version)

    def _on_slot_wait(self, message: messages.SlotWaitChanged) -> None:
        if (submitted := self._submitted.get(message.span_id)) is None:
            return
        if message.is_waiting:
            submitted.reservation.count_slot_wait()
        else:
            submitted.reservation.end_slot_wait()

    def _substitute(self, message: Frame, error: Exception) -> Frame | None:
        """Make sure that the scheduler hears of each request's beginning and end."""
        if isinstance(message, messages.CancelCall):
            return messages.CancelCall(message.span_id, internal_error(error))
        if isinstance(message, messages.EndCall):
            return messages.EndCall(message.span_id, message.status, internal_error(error))
        if not isinstance(message, messages.SubmitCall):
            return None
        request = message.request
        self._link.take_back(request.inputs)
        if submitted := self._submitted.pop(request.record.span_id, None):
            finding = VALUE_UNENCODABLE(
                f"a request to model `{request.model}` cannot pass between the server's "
                f"processes: {error}",
                "use valid Unicode, integers of up to 64 bits, and less than 4 GiB",
                model=request.model,
            )
            submitted.exchange.take_refusal(finding)
        return messages.Announce(request.record)
