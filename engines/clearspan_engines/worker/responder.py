"""A request inside the worker: its inputs, and the one way to answer it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from numpy import ndarray

from ..findings.catalogue import lifecycles as codes
from ..findings.finding import Fault, Finding
from ..findings.places import Place
from ..protocol.frames import Begun, Options, Parameters, Request, Response
from ..protocol.signature import recast
from ..protocol.structs import plain_writes
from ..protocol.tensors import DTYPES, Array, Tensor, to_array, to_bytes
from .device_faults import check_context
from .output_checks import NamedArray

if TYPE_CHECKING:
    from ..checks.growth import SizeSeries
    from .context import Desk
    from .instrument.failures import Failure
    from .ledger import Future


class Refusal(Exception):
    """Raised into the model to stop it. What went wrong has been reported already."""

    reported = True


@plain_writes
class Batch(Struct, eq=False):
    """One call of the engine's `execute`, and all that it sets going."""

    id: int
    begun_ns: int
    called_ns: int
    progress_ns: int
    calls: list[Call] = field(default_factory=list)  # those still open
    ids: tuple[int, ...] = ()
    returned_ns: int = 0
    executing: bool = True
    announced: bool = False
    returned: list[Response] = field(default_factory=list)
    live: dict[int, Future] = field(default_factory=dict)
    future_count: int = 0
    failure: Failure | None = None
    read_a_failure: bool = False
    waits: int = 0  # calls to other models that are under way
    stalled: bool = False
    clue: str = ""  # why something that the model looked up was None

    def is_idle(self) -> bool:
        return not self.executing and not self.live

    def is_active(self) -> bool:
        return self.executing or bool(self.calls) or monotonic_ns() - self.progress_ns < 10**9

    def announce(self, desk: Desk) -> None:
        if not self.announced:
            self.announced = True
            desk.link.post(Begun(self.id, self.begun_ns, self.called_ns))


@plain_writes
class Call(Struct, eq=False):
    _desk: Desk
    id: int
    batch: Batch
    inputs: list[Tensor]
    wanted: tuple[str, ...]
    options: Options
    rows: int = 0  # if the model batches
    cancelled: bool = False
    paused: bool = False
    rescheduled: bool = False
    ended: bool = False  # the gateway has been told
    finalized: bool = False  # the model has sent FINAL
    response_count: int = 0
    buffered_bytes: int = 0
    sender: Future | None = None
    failure: Failure | None = None
    last_sent_at: Place | None = None
    kept_sender: Any = None  # between the iterations of a rescheduled request
    _held: Response | None = None
    _series: dict[str, SizeSeries] | None = None  # of a stream's outputs
    _watch: weakref.ref[Any] | None = None

    def __repr__(self) -> str:  # the default would show tensors' values
        return f"<call {self.id}>"

    def rejoin(self, batch: Batch, request: Request) -> None:
        """A call that was rescheduled joins a batch for each iteration."""
        self.batch.calls.remove(self)
        self.batch, self.rescheduled = batch, False
        self.inputs, self.wanted, self.options = request.inputs, request.outputs, request.options

    def take_inputs(self) -> dict[str, Array]:
        """The inputs as private, writable arrays, in the shapes that the model expects."""
        specs = self._desk.signature.inputs
        arrays = {}
        for tensor in self.inputs:
            shape, data = tensor.shape, tensor.data
            spec = specs.get(tensor.name)
            if spec is not None and spec.reshape is not None:
                shape = recast(shape, spec.shape, spec.reshape)
            if tensor.datatype == "BYTES":
                array = to_array(tensor).reshape(shape)
            else:
                buffer = bytearray(data) if type(data) is bytes else data
                array = ndarray(shape, DTYPES[tensor.datatype], buffer)
            arrays[tensor.name] = array
            tensor.data = None  # frees its block; the shape stays, for findings
        return arrays

    def answer(
        self,
        outputs: Sequence[NamedArray],
        error: Finding | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        """Give the one response that `execute` returns. It leaves when `execute` is over."""
        if self.response_count or self.finalized:
            self._refuse_second_response(None)
        elif not self.ended:
            try:
                response = self._response(outputs, error, parameters, True)
            except Fault as fault:
                response = Response(self.id, None, fault.finding, True, monotonic_ns())
            self._close("failed" if response.error else "done")
            if self.batch.executing:
                response.at_ns = self.batch.returned_ns or response.at_ns
                self.batch.returned.append(response)
            else:
                self._desk.link.send(response)

    def send(
        self,
        outputs: Sequence[NamedArray] | None,
        error: Finding | None,
        parameters: Parameters | None,
        final: bool,
        place: Place | None,
    ) -> None:
        """Send a response, the end, or both, from any thread. May wait, or raise Refusal."""
        desk = self._desk
        if self.finalized:
            raise self._refuse_after_final(place)
        self.finalized = final
        self.last_sent_at = place
        desk.sent_ns = monotonic_ns()
        if self._series is None and desk.signature.decoupled:
            self._series = {}
        shared_thread = desk.pacing.note_sender(self)
        # Read before the copy: a response that took shared memory must be sent, to free it.
        was_cancelled = self.cancelled
        response = None
        if outputs is not None or error is not None:
            if self.response_count and not desk.signature.decoupled:
                raise self._refuse_second_response(place)
            self.response_count += 1
            try:
                response = self._response(outputs or (), error, parameters, final)
            except Fault as fault:
                # An exception would end a shared thread's other requests too. Such a thread
                # first gets the chance to see that this one is cancelled.
                spare = shared_thread and not self.ended
                self.fail(fault.finding)
                if spare:
                    return
                raise Refusal(fault.finding.message) from None
        if final:
            if not (self.response_count or desk.signature.decoupled or self.cancelled):
                response = Response(self.id, None, self._no_response(place))
            response = response or self._held or Response(self.id, None)
            response.final, response.at_ns = True, monotonic_ns()
            self._end(response, "done")
        elif response is None:
            return
        elif not desk.signature.decoupled:
            self._held = None if self.ended else response  # its client gets one reply, with FINAL
        elif not was_cancelled:
            self._emit(response)
            if self.paused:
                desk.pacing.hold_back(self, response)

    def fail(self, finding: Finding) -> None:
        """End the request on the model's behalf. To the model, it looks cancelled."""
        self.cancelled = True
        self._end(Response(self.id, None, finding, True, monotonic_ns()), "failed")

    def abandon(self, finding: Finding) -> None:
        """End a request whose sender is gone."""
        if self.cancelled:
            self._end(Response(self.id, None), "cancelled")
            return
        response = self._held or Response(self.id, None, finding)
        if self._held:  # the answer is whole, so the client may as well have it
            finding.severity = "warning"
            response.warnings = [*(response.warnings or ()), finding]
        response.final, response.at_ns = True, monotonic_ns()
        self._end(response, "leaked")

    def watch(self, sender: object, taken_at: Place | None) -> None:
        """Enter the sender in the ledger, held weakly: if it is collected, nobody can answer."""
        if self.sender is None and not self.ended:
            desk = self._desk
            self.sender = desk.ledger.open("sender", "response sender", taken_at, self)
            # The collector may run in any thread at any point, so it only leaves word.
            self._watch = weakref.ref(
                sender, lambda _: desk.soon(lambda: desk.failures.sender_collected(self))
            )
        elif self.sender is not None and self.sender.place is None:
            self.sender.place = taken_at

    def _response(
        self,
        outputs: Sequence[NamedArray],
        error: Finding | None,
        parameters: Parameters | None,
        final: bool,
    ) -> Response:
        if error is not None:
            check_context(self._desk, error, error.message)  # models often catch everything
            return Response(self.id, None, error, final, monotonic_ns(), parameters)
        desk = self._desk
        warnings: list[Finding] = []
        tensors = desk.checker.check(outputs, self.wanted, self.rows, self._series, warnings)
        # Only a response that is sure to be sent may take a block of shared memory.
        leaves_now = not self.cancelled and (final or desk.signature.decoupled)
        copy = desk.link.copy_out if leaves_now else to_bytes
        for tensor in tensors:  # now, because models reuse their output buffers
            if tensor.datatype != "BYTES":
                tensor.data = copy(tensor.data, tensor.datatype)
        now_ns = monotonic_ns()
        return Response(self.id, tensors, None, final, now_ns, parameters, warnings or None)

    def _emit(self, response: Response) -> None:
        self.batch.progress_ns = self._desk.progress_ns = response.at_ns
        self.batch.announce(self._desk)
        self._desk.link.send(response)

    def _end(self, response: Response, state: Any) -> None:
        if self._close(state):
            self._emit(response)

    def _close(self, state: Any) -> bool:
        desk = self._desk
        if desk.calls.pop(self.id, None) is None:  # atomic, so only one thread gets to end it
            return False
        self.ended = True
        self.batch.calls.remove(self)
        if self._held or self.failure or self.kept_sender:
            self._held = self.failure = self.kept_sender = None
        if self.sender is not None:
            self._watch = None
            desk.ledger.close(self.sender, state)
        return True

    def _no_response(self, place: Place | None) -> Finding:
        desk = self._desk
        finding = desk.finding(
            codes.NO_RESPONSE,
            f"model `{desk.model}` sent the FINAL flag with no response, but it is not decoupled, "
            "so its client needs exactly one",
            "send a response or an error first; to say that there is nothing, send empty tensors",
        )
        return desk.places.point(finding, place)

    def _refuse_after_final(self, place: Place | None) -> Refusal:
        desk = self._desk
        finding = desk.finding(
            codes.SEND_AFTER_FINAL,
            f"model `{desk.model}` used a response sender after the FINAL flag, so its client "
            f"got a stream that was closed after {self.response_count} of its responses",
            "set FINAL only on the last response, or send it alone at the end",
            final_sent_at=desk.places.show(self.last_sent_at),
        )
        desk.report(desk.places.point(finding, place), (self.id,))
        return Refusal(finding.message)

    def _refuse_second_response(self, place: Place | None) -> Refusal:
        desk = self._desk
        finding = desk.finding(
            codes.TOO_MANY_RESPONSES,
            f"model `{desk.model}` gave more than one response to a request, but is not decoupled",
            "to stream, add `model_transaction_policy { decoupled: true }` to its config.pbtxt; "
            "otherwise either send one response or return it",
        )
        desk.places.point(finding, place or self.last_sent_at)
        if self.ended:
            desk.report(finding, (self.id,))
        self.fail(finding)
        return Refusal(finding.message)
