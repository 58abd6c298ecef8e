"""One client's inference request, from its first byte to its end, whatever the protocol.

A front end subclasses `Exchange`. It decodes the request and calls `submit`. Each response then
arrives at `respond`, which applies classification and shared memory, and hands the result to the
subclass's `write_response` or `write_error`. The subclass calls `finish` after the last of them.

Decoding and encoding are first tried on the event loop. If either turns out to be heavy, it is done
again on a thread, through `read_later` or `write_later`. The `offload` package explains how.

In on-demand mode, decoding fails if the model is not loaded. `fail` then has it loaded, and the
request is decoded again.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic_ns
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE, UNKNOWN_MODEL
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Options, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from ..calls import cancellation
from ..core import Core, Submit
from ..detectors.json_tensors import JsonTensors
from ..detectors.label_counts import LabelCounts
from ..detectors.shared_memory_overlaps import SliceUse
from ..settings import Settings
from ..tracing.recorder import internal_error
from ..tracing.records import Record
from .access import Access
from .admission import Budget, Reservation
from .classification import classify
from .errors import ErrorFormat
from .inference import RequestedOutput
from .offload import INLINE_COPY_BYTES, Offloader, TooHeavyError, leave_loop
from .origins import OriginReader, RequestOrigin
from .server_state import ServerState
from .shared_memory import SharedMemoryInput, SharedMemoryRegions, SharedMemorySlice

T = TypeVar("T")

_MAX_RECORDED_NAME_CHARS = 256
_NOT_LOADED_CODES = (UNKNOWN_MODEL.name, MODEL_UNAVAILABLE.name)
# An unload request may take a model away again before a request that waited for it is decoded.
_MAX_LOAD_WAITS = 5


class _Retry(NamedTuple):
    """How to decode a request again once its model has loaded. `size` is its size in bytes."""

    start: Callable[[], None]
    size: int


@dataclass(frozen=True)
class FrontendContext:
    """What the front ends need to serve an inference request."""

    settings: Settings
    core: Core
    state: ServerState
    access: Access
    origins: OriginReader
    budget: Budget
    errors: ErrorFormat
    regions: SharedMemoryRegions
    offloader: Offloader
    # A shutdown waits for these, and then ends those that are left.
    exchanges: set[Exchange] = field(default_factory=set)
    json_tensors: JsonTensors = field(default_factory=JsonTensors)
    label_counts: LabelCounts = field(default_factory=LabelCounts)


class Exchange:
    """A client's side of one inference request. It is the receiver of that request's call."""

    __slots__ = (
        "_backlog",
        "_baggage",
        "_is_paused",
        "_labels",
        "_retry",
        "asked_version",
        "context",
        "done",
        "is_submitted",
        "load_waits",
        "record",
        "request_id",
        "requested",
        "reservation",
        "signature",
    )
    # The subclass sets this while it decodes the request, once it knows which model is meant.
    signature: Signature

    def __init__(
        self, context: FrontendContext, record: Record, origin: RequestOrigin | None = None
    ) -> None:
        self.context = context
        self.record = record
        self._baggage = ""
        if origin is not None:
            origin.write_to(record)
            self._baggage = origin.baggage
        self.reservation = Reservation(context.budget, record.model)
        # This stays empty if the client wants every output, as it is.
        self.requested: dict[str, RequestedOutput] = {}
        self.request_id = self.asked_version = ""
        self.is_submitted = self._is_paused = self.done = False
        self.load_waits = 0
        self._retry: _Retry | None = None
        # Responses wait here while an earlier one is encoded off the loop.
        self._backlog: deque[Response] | None = None
        context.exchanges.add(self)

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        """Send a response to the client. `outputs` is None for a bare end. May raise Fault."""
        raise NotImplementedError

    def write_error(self, finding: Finding, *, final: bool) -> None:
        """Send an error to the client. A stream may go on after one that is not `final`."""
        raise NotImplementedError

    def is_reader_behind(self) -> bool:
        """Say whether a stream's producer should stay paused until its client has read more."""
        return False

    def reads_steps(self) -> bool:
        """Say whether the reply is made partly from the record's steps."""
        return self.context.settings.server_timing or bool(self.record.caller)

    def has_alias_resolved(self) -> bool:
        """Say whether the unknown name that the client gave is now another name of some model."""
        return False

    def identify(self, model: str, request_id: str) -> None:
        """Put the names that the client gave in the trace, so that even a refusal is found."""
        self.request_id = request_id
        self.record.model = model[:_MAX_RECORDED_NAME_CHARS]
        if request_id:  # Otherwise the record keeps the ID from the header, if there was one.
            self.record.request_id = request_id[:_MAX_RECORDED_NAME_CHARS]

    def allow_retry(self, start: Callable[[], None], size: int) -> None:
        """Register the function that restarts this request, in case its model must load first."""
        if self.load_waits < _MAX_LOAD_WAITS:
            self._retry = _Retry(start, size)

    def submit(
        self, inputs: list[Tensor], options: Options, *, streaming: bool, deadline_ns: int = 0
    ) -> None:
        """Hand the request to the core. Raises Fault if the byte budget has no room for it."""
        model = self.signature.model
        size = 0  # Compressed, JSON and shared-memory inputs may be larger than what was sent.
        uses_shared_memory = False
        for tensor in inputs:
            size += len(tensor.data)
            if type(tensor) is SharedMemoryInput:
                uses_shared_memory = True
        self.reservation.hold(size, model)
        if outputs := tuple(self.requested):
            self._fetch_labels()
            uses_shared_memory |= any(each.shared_memory for each in self.requested.values())
        slices = None
        if uses_shared_memory:
            slices = self._slices([t.source for t in inputs if type(t) is SharedMemoryInput])
            inputs = [Tensor(t.name, t.datatype, t.shape, t.data) for t in inputs]
        self.is_submitted, self._retry = True, None
        request = Submit(
            self.record,
            model,
            self.asked_version,
            inputs,
            outputs,
            options,
            streaming,
            deadline_ns,
            self._baggage,
            slices,
        )
        self.context.core.submit(request, self, self.reservation)

    def take_refusal(self, finding: Finding) -> None:
        """Take an error that a core in this process would have given during `submit`."""
        self.is_submitted = False
        self.respond(Response(0, None, finding))

    def use_version(self, version: str) -> None:
        """Follow a request to the model that took it, which a reload may have replaced."""
        self.signature = self.context.core.describe(self.signature.model, version)
        self._fetch_labels()

    def respond(self, response: Response) -> None:
        """Take a response from the core."""
        if self.done:
            return
        if self._backlog is not None:
            self._backlog.append(response)
            self.pause_producer(True)
            return
        if response.error is not None:
            self.write_error(response.error, final=response.final)
            return
        try:
            outputs = response.outputs
            if self.requested and outputs:
                if self._labels:
                    self._check_labels(outputs)
                try:
                    outputs = self._as_requested(outputs)
                except TooHeavyError:
                    write = partial(self.write_response, response=response)
                    self.write_later(partial(self._as_requested, outputs), write)
                    return
            self.write_response(outputs, response)
        except Exception as error:
            self.fail(error)

    def pause_producer(self, paused: bool) -> None:
        """Apply backpressure to the model, or lift it."""
        if paused != self._is_paused and self.is_submitted:
            self._is_paused = paused
            self.context.core.pause(self.record.span_id, paused)

    def cancel(self, reason: Finding) -> None:
        """Stop the model's work, if it has begun. This tells the client nothing."""
        self.context.core.cancel(self.record.span_id, reason)

    def fail(self, error: BaseException | Finding) -> None:
        """End the request from the gateway's side, and tell the client."""
        if self.done:
            return
        if not isinstance(error, Finding):
            error = error.finding if isinstance(error, Fault) else internal_error(error)
        retry, self._retry = self._retry, None
        if retry is not None and error.code in _NOT_LOADED_CODES:
            self._wait_for_load(retry)
            return
        self.cancel(error)
        self.write_error(error, final=True)

    def end_early(self, finding: Finding) -> None:
        """End the request because the server is stopping."""
        self.fail(finding)

    def abandon(self, why: str, status: str) -> None:
        """End the request because its client has gone."""
        if not self.done:
            reason = cancellation(self.record.model, why)
            if not self.is_submitted:  # Nothing says yet that the name is a model's.
                reason = replace(reason, context={})
            self.cancel(reason)
            self.finish(status, reason)

    def finish(self, status: str, error: Finding | None = None) -> None:
        """Free the request's part of the budget, and close its trace."""
        self.done, self._retry = True, None
        self.reservation.release()
        self.context.exchanges.discard(self)
        self.context.core.end(self.record, status, error)

    def read_later(self, model: str, work: Callable[[], T], use: Callable[[T], None]) -> None:
        """Decode the request off the loop. `model` is the one that it seems to be for."""
        # All unknown names share one offload queue, or a client could start a thread for each.
        self._off_loop(("requests", model if self.context.core.has_model(model) else ""), work, use)

    def write_later(self, work: Callable[[], T], use: Callable[[T], None]) -> None:
        """Encode a response off the loop. Those that follow it wait until `use` has written it."""
        self._backlog = deque()

        def write(result: T) -> None:
            backlog, self._backlog = self._backlog or deque(), None
            use(result)
            self._catch_up(backlog)

        self._off_loop(("responses", self.signature.model), work, write)

    def _wait_for_load(self, retry: _Retry) -> None:
        """Hold the request, within the byte budget, until its model has loaded."""

        def resume(refusal: Finding | None) -> None:
            if refusal is not None and not self.has_alias_resolved():
                self.fail(refusal)
            elif not self.done:
                retry.start()

        try:
            self.reservation.hold(retry.size, self.record.model)
        except Fault as fault:
            self.fail(fault)
        else:
            self.load_waits += 1
            self.context.core.load(self.record, resume)

    def _fetch_labels(self) -> None:
        """Fetch the class labels now, because the model may be unloaded before it answers."""
        self._labels: dict[str, list[str]] = {}
        for name, wanted in self.requested.items():
            if wanted.classes:
                model, version = self.signature.model, self.signature.version
                self._labels[name] = self.context.core.labels(model, version, name)

    def _check_labels(self, outputs: list[Tensor]) -> None:
        inspect = self.context.label_counts.inspect
        for tensor in outputs:
            labels = self._labels.get(tensor.name, ())
            if finding := inspect(self.signature, tensor, labels, monotonic_ns()):
                self.context.core.warn(finding, self.record)

    def _slices(self, read: list[SharedMemorySlice]) -> list[SliceUse]:
        """List the shared memory that the request uses, for the detector of overlaps."""
        signature, span_id = self.signature, self.record.span_id
        # A tensor that the model lacks fails the request, which then overwrites nothing.
        outputs = [
            wanted.shared_memory.used_by(signature.model, span_id, is_output=True)
            for name, wanted in self.requested.items()
            if wanted.shared_memory is not None and name in signature.outputs
        ]
        return outputs + [
            source.used_by(signature.model, span_id, is_output=False)
            for source in read
            if source.tensor in signature.inputs
        ]

    def _catch_up(self, backlog: deque[Response]) -> None:
        """Deliver the responses that arrived while an earlier one was encoded."""
        while backlog and self._backlog is None:
            self.respond(backlog.popleft())
        if self._backlog is not None:  # Another response has gone off the loop.
            self._backlog = backlog
        elif not self.is_reader_behind():
            self.pause_producer(False)

    def _off_loop(
        self, key: tuple[str, str], work: Callable[[], T], use: Callable[[T], None]
    ) -> None:
        """Run `work` in the offload queue `key`, and then `use` its result on the loop."""
        # What the job holds stays charged until it is done, even if the request ends sooner.
        held = self.reservation
        self.reservation = Reservation(held.budget, held.model)

        def attempt() -> T | None:
            return None if self.done else work()

        def resume(future: asyncio.Future[T | Finding | None]) -> None:
            result = future.exception() or future.result()
            if self.done:
                held.release()
                return
            self.reservation = held
            try:
                if isinstance(result, (Finding, BaseException)):
                    self.fail(result)
                elif result is not None:
                    use(result)
            except Exception as error:
                self.fail(error)

        self.context.offloader.submit(key, attempt, held).add_done_callback(resume)

    def _as_requested(self, outputs: list[Tensor]) -> list[Tensor]:
        """Classify outputs or write them to shared memory. Like Triton, keep the model's order."""
        results, copied_bytes = [], 0
        for tensor in outputs:
            if (wanted := self.requested.get(tensor.name)) is None:
                continue
            if wanted.shared_memory is not None:
                if (copied_bytes := copied_bytes + len(tensor.data)) > INLINE_COPY_BYTES:
                    leave_loop()
                wanted.shared_memory.write(tensor.data)
            if wanted.classes:
                tensor = classify(self.signature, tensor, wanted.classes, self._labels[tensor.name])
            results.append(tensor)
        return results
