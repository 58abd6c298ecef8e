"""What every model does around its own work: check, record, count and cache each call."""

import asyncio
import itertools
from functools import partial
from time import monotonic_ns
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import holds_nan

from ..calls import Call
from ..detectors.missing_outputs import first_sources, review
from ..metrics.statistics import Statistics
from ..storage.capture_recorder import CaptureRecorder
from ..tracing import folding
from ..tracing.recorder import Recorder
from ..tracing.records import ResponseFact, Step
from .cache import MAX_ENTRY_BYTES, ResponseCache, find_key
from .validate_inputs import validate_inputs

_MAX_REMEMBERED_LAYOUTS = 1024
_LOOKING_UP = "pending"
# A larger answer waits to be encoded off the loop, so the budget must count it meanwhile.
_LARGE_ANSWER_BYTES = 64 << 10
# Not by record, because the step of a batch's call to another model is in several.
_step_numbers = itertools.count(1)
_serials = itertools.count(1)


class Model:
    """One loaded version. A subclass starts and stops calls, and hands responses to `deliver`.

    Keep a subclass below 30 attributes in all: with more, CPython reads each of them slowly.
    """

    def __init__(self, signature: Signature, config: Any, digest: str, recorder: Recorder) -> None:
        self.signature = signature
        self.name = signature.model
        self.version = signature.version
        self.config = config
        self.digest = digest
        self.serial = next(_serials)  # a reload gives a new one, even with the same digest
        self.recorder = recorder
        self.statistics = Statistics()
        self.cache: ResponseCache | None = None
        self.capture_recorder: CaptureRecorder | None = None
        self.directory = ""
        self.labels: dict[str, list[str]] = {}  # for classification, by output
        self.stream_source = self.name  # the model that makes this one decoupled, if it is
        self.open_calls = 0
        self.holders = 0  # retired ensembles whose open requests may yet call it
        self.is_closed = False
        self._rows_of_layout: dict[Any, int] = {}

    def is_up(self) -> bool:
        return True

    async def is_ready(self) -> bool:
        return self.is_up()

    def parts(self) -> list["Model"]:
        """The models whose code decides this one's answers. Raises Fault if one is not loaded."""
        return [self]

    def labels_of(self, output: str) -> list[str]:
        return self.labels.get(output, [])

    def producer_of(self, output: str) -> tuple["Model", str]:
        """The model that makes an output, and its name there."""
        return self, output

    def pending_count(self) -> int:
        return 0

    def refresh(self) -> None:
        """Bring the steps of running calls up to date, for a reader of their traces."""

    def retire(self) -> None:
        """It gets no more requests from clients, and will be closed once it is out of use."""

    async def close(self) -> None:
        """Free what the model holds. It has no open calls by now."""

    def _start(self, call: Call, now_ns: int) -> None:
        """May raise Fault to refuse the call."""
        raise NotImplementedError

    def _stop(self, call: Call) -> None:
        raise NotImplementedError

    def _pause(self, call: Call, paused: bool) -> None:
        raise NotImplementedError

    def submit(self, call: Call) -> None:
        """The call may get its end before this returns."""
        now_ns = monotonic_ns()
        listed = []  # a comprehension would cost a call
        for tensor in call.inputs:
            listed.append((tensor.name, tensor.datatype, tensor.shape, len(tensor.data)))
        facts = tuple(listed)
        call.model = self
        call.step = step = Step(
            next(_step_numbers),
            self.name,
            self.version,
            self.digest,
            now_ns,
            facts,
            [],
            call.origin,
            call.lineage,
        )
        call.record.step_count += 1
        if call.parent is None:
            call.record.steps.append(step)
        else:
            folding.add_child(call.parent.step, step)
        self.open_calls += 1
        if self.capture_recorder is not None:
            self.capture_recorder.submitted(call)
        try:
            call.rows = self._rows_of_layout.get((facts, call.outputs)) or self._check(call)
            if self.cache is None:
                self._start(call, now_ns)
            else:
                step.cache = _LOOKING_UP
                look_up = partial(self._look_up, self.cache, call)
                find_key(self, call, look_up, shared=self.cache.is_shared)
        except Fault as fault:
            self.fail(call, fault.finding)

    def deliver(self, call: Call, response: Response) -> None:
        if call.ended:
            return
        step, outputs = call.step, response.outputs
        at_ns = response.at_ns or monotonic_ns()
        codes = self._report_all(call, response) if response.error or response.warnings else ()
        if outputs is not None:
            facts = []
            for tensor in outputs:
                step.response_bytes += (size := len(tensor.data))
                facts.append((tensor.name, tensor.datatype, tensor.shape, size))
            if self.signature.decoupled:
                self.statistics.timings.add_response(step, at_ns)
            fact = ResponseFact(step.response_count, at_ns, tuple(facts), codes)
            folding.add_response(step, fact)
            step.response_count += 1
        elif codes:
            folding.add_response(step, ResponseFact(step.response_count, at_ns, (), codes))
        if self.capture_recorder is not None:
            self.capture_recorder.responded(call, response)
        on_response = call.on_response
        if response.final:
            if not (call.origin or response.error) and (
                not outputs
                or len(outputs) < len(call.outputs or self.signature.outputs)
                or step.response_count > 1
            ):
                for finding in review(call):
                    self.report(call, finding)
            if (
                call.cache_key
                and self.cache
                and not codes
                and step.response_bytes <= MAX_ENTRY_BYTES
            ):
                self.cache.put(call.cache_key, response)
            if step.response_bytes > _LARGE_ANSWER_BYTES and call.account and not call.parent:
                # A stream's earlier responses have left, so only one of average size is counted.
                call.account.expect_answer(step.response_bytes // step.response_count)
            self._end(call, response.error)
            on_response(call, response)  # first, so that its client does not wait for the counting
            self._count(call, response.error or call.stream_error, at_ns)
        else:
            on_response(call, response)

    def fail(self, call: Call, finding: Finding) -> None:
        self.deliver(call, Response(0, None, finding))

    def cancel(self, call: Call, reason: Finding) -> None:
        if not call.ended:
            call.ended = True
            if call.step.cache != _LOOKING_UP:
                self._stop(call)
            self._end(call, reason)
            self._count(call, reason, call.step.end_ns)

    def pause(self, call: Call, paused: bool) -> None:
        if not call.ended and paused != bool(call.paused_since_ns):
            now_ns = monotonic_ns()
            if not paused:
                call.step.paused_ns += now_ns - call.paused_since_ns
            call.paused_since_ns = now_ns if paused else 0
            if call.step.cache != _LOOKING_UP:
                self._pause(call, paused)

    def report(self, call: Call, finding: Finding) -> bool:
        """Returns False if the finding is not this call's fault after all."""
        if finding.code == NAN_OUTPUT.name and (call.ended or _was_given_nan(call)):
            return False
        self.recorder.report(_with_call_path(finding, call), call.record, call.step)
        return True

    def _check(self, call: Call) -> int:
        sources = first_sources(call)
        try:
            rows = validate_inputs(self.signature, call.step.inputs, call.outputs, sources)
        except Fault as fault:
            _point_at_producer(fault.finding, call)
            raise
        if len(self._rows_of_layout) >= _MAX_REMEMBERED_LAYOUTS:
            self._rows_of_layout.clear()
        self._rows_of_layout[call.step.inputs, call.outputs] = rows
        return rows

    def _look_up(self, cache: ResponseCache, call: Call, key: bytes) -> None:
        if not call.ended:
            cache.look_up(key, partial(self._after_look_up, call, key))

    def _look_up_later(self, call: Call, key: bytes) -> None:
        """Look up again a hit that backpressure held back, since it may have been evicted."""
        if self.cache is not None:
            asyncio.get_running_loop().call_soon(self._look_up, self.cache, call, key)

    def _after_look_up(self, call: Call, key: bytes, response: Response | None) -> None:
        if call.ended:
            return
        statistics, now_ns = self.statistics, monotonic_ns()
        if response is not None:
            if call.must_wait(partial(self._look_up_later, call, key)):
                return
            call.step.cache = "hit"
            statistics.cache_hits += 1
            statistics.cache_hit_ns += now_ns - call.step.start_ns
            self.deliver(call, response)
            return
        call.cache_key, call.step.cache = key, "miss"
        statistics.cache_misses += 1
        statistics.cache_miss_ns += now_ns - call.step.start_ns
        try:
            self._start(call, now_ns)
        except Fault as fault:
            self.fail(call, fault.finding)

    def _report_all(self, call: Call, response: Response) -> tuple[str, ...]:
        if response.error is not None:
            call.stream_error = response.error = _with_call_path(response.error, call)
        findings = filter(None, [*(response.warnings or ()), response.error])
        return tuple(finding.code for finding in findings if self.report(call, finding))

    def _end(self, call: Call, error: Finding | None) -> None:
        step = call.step
        step.end_ns = monotonic_ns()
        if error is not None:
            step.error = error.code
        if call.paused_since_ns:
            step.paused_ns += step.end_ns - call.paused_since_ns
        if step.fold_at:
            folding.fold_children(step)
        call.ended = True
        # Calls are hidden from the collector, so these cycles must be broken here.
        call.inputs, call.on_response, call.state = [], _ignore, None
        self.open_calls -= 1

    def _count(self, call: Call, error: Finding | None, finished_ns: int) -> None:
        step, statistics = call.step, self.statistics
        statistics.last_inference_wall_ns = call.record.wall_ns
        if error is None:
            statistics.add_call(step, finished_ns, 0 if step.cache == "hit" else call.rows)
        else:
            statistics.failures[_failure_reason(error, step)] += 1
            statistics.add_call(step, finished_ns, -1)


def _ignore(_call: Call, _response: Response) -> None:
    pass


def _with_call_path(finding: Finding, call: Call) -> Finding:
    """The finding as this call's request sees it. Several requests may share the original."""
    path = call.path()
    if known := finding.context.get("call_path"):
        if known[: len(path)] == path or path[-1] not in known:
            return finding
        # A batch's call to another model (BLS) was made under only one of the batch's requests.
        path += known[known.index(path[-1]) + 1 :]
    elif call.parent is None:
        return finding
    return replace(finding, context=finding.context | {"call_path": path})


def _failure_reason(error: Finding, step: Step) -> str:
    if error.status == "CANCELLED":
        return "CANCELED"
    if step.begun_ns:
        return "BACKEND"
    return "REJECTED" if error.status == "UNAVAILABLE" else "OTHER"


def _was_given_nan(call: Call) -> bool:
    """Only the first step at which NaN appears is to blame. It may be one that this call made."""
    findings = call.record.findings or ()
    blamed = {finding.context["model"] for finding in findings if finding.code == NAN_OUTPUT.name}
    if any(step.model in blamed for child in call.step.children or () for step in child.walk()):
        return True
    return any(map(holds_nan, call.inputs))


def _point_at_producer(finding: Finding, call: Call) -> None:
    """Give a refusal the line that made the tensor, or the line that made the call."""
    context = finding.context
    subject = (context.get("model"), context.get("tensor"))
    for warning in call.record.findings or ():
        if (warning.context.get("model"), warning.context.get("tensor")) == subject:
            context |= {k: warning.context[k] for k in ("version", "where") if k in warning.context}
            finding.source = warning.source
            return
    if call.origin is not None and call.origin.where:
        context["where"] = call.origin.where
