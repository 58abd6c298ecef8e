"""What every kind of model does around its own work.

`Model.submit` opens the call's step in the trace, validates its inputs, tries the response cache,
and then calls the subclass's `_start`, which sets the work going and gives the call an `Execution`.

Each response comes back through `Model.deliver`, which reports its findings, records it, and passes
it to the call's receiver. The last one also runs the detectors, fills the cache, ends the call and
counts it in the statistics. `Model.cancel` is the only other way in which a call ends.
"""

import asyncio
import itertools
from functools import lru_cache, partial
from time import monotonic_ns
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.findings.catalogue.workers import FRONTEND_EXITED
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import holds_nan

from ..calls import Call
from ..detectors import CALL_DETECTORS
from ..metrics.statistics import Statistics
from ..storage.capture_recorder import CaptureRecorder
from ..tracing import folding
from ..tracing.recorder import Recorder
from ..tracing.records import ResponseFact, Source, Step
from ..tracing.waits import begin_wait, end_wait
from .cache import MAX_ENTRY_BYTES, ResponseCache, find_key
from .misspelt_outputs import with_misspelling, with_place_of
from .validate_inputs import validate_inputs

_MAX_REMEMBERED_LAYOUTS = 1024
# A larger answer waits to be encoded off the loop, so the budget must count it meanwhile.
_LARGE_ANSWER_BYTES = 64 << 10
# A quicker cache miss is not worth an event, so it counts as part of the wait in the queue.
_NOTABLE_LOOK_UP_NS = 500_000
# Steps are numbered across records, because a batch's BLS call appears in each member's record.
_step_numbers = itertools.count(1)
_serials = itertools.count(1)


class Model:
    """One loaded version of a model.

    Keep a subclass below 30 attributes in all: with more, CPython reads each of them slowly.
    """

    def __init__(self, signature: Signature, config: Any, digest: str, recorder: Recorder) -> None:
        self.signature = signature
        self.name = signature.model
        self.version = signature.version
        self.config = config
        self.digest = digest
        self.serial = next(_serials)  # A reload gives a new serial, even with the same digest.
        self.recorder = recorder
        self.statistics = Statistics()
        self.cache: ResponseCache | None = None
        self.capture_recorder: CaptureRecorder | None = None
        self.directory = ""
        self.labels: dict[str, list[str]] = {}
        # An ensemble is decoupled if one of its steps is, and this then names that step's model.
        self.stream_source = self.name
        self.open_calls = 0
        # This counts the retired ensembles whose open requests may yet call this model.
        self.holders = 0
        self.is_closed = False
        self._detectors = [each for each in CALL_DETECTORS if each.applies_to(signature)]
        validate = partial(validate_inputs, signature, sources={})
        self._validate_and_count_rows = lru_cache(_MAX_REMEMBERED_LAYOUTS)(validate)

    def is_up(self) -> bool:
        """Say whether anything could run a request now, without asking the model's own code."""
        return True

    async def is_ready(self) -> bool:
        """Answer a readiness probe, which may run the model's `is_ready`."""
        return self.is_up()

    def parts(self) -> list["Model"]:
        """List the models whose code decides the answers. Raises Fault if one is not loaded."""
        return [self]

    def labels_of(self, output: str) -> list[str]:
        """Return the names of an output's classes, for the classification extension."""
        return self.labels.get(output, [])

    def producer_of(self, output: str, step: Step | None) -> tuple["Model", str] | None:
        """Return the model that makes an output of the call `step`, and the output's name there.

        Returns None if no model was to make it, because an ensemble skipped its makers.
        """
        return self, output

    def first_source(self, source: Source, step: Step) -> Source:
        """Follow a tensor from a step below the call `step` into any ensembles nested there."""
        return source

    def pending_count(self) -> int:
        """Count the calls that have not begun to execute."""
        return 0

    def has_open_sequences(self) -> bool:
        """Say whether the model holds the state of a sequence, which an unload would lose."""
        return False

    def refresh(self) -> None:
        """Bring the steps of running calls up to date, for a reader of their traces."""

    def retire(self) -> None:
        """Note that clients send no more requests. `close` follows when the last has ended."""

    async def close(self) -> None:
        """Free what the model holds."""

    def submit(self, call: Call) -> None:
        """Take a new call. It may get its last response before this returns."""
        call.model, call.arrived_ns = self, monotonic_ns()
        listed = []
        for tensor in call.inputs:
            listed.append((tensor.name, tensor.datatype, tensor.shape, len(tensor.data)))
        call.input_facts = facts = tuple(listed)
        call.step = step = Step(
            next(_step_numbers),
            self.name,
            self.version,
            self.digest,
            call.arrived_ns,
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
            call.rows = self._validate_and_count_rows(facts, call.outputs)
        except Fault as fault:
            call.fail(self._blame_producer(call, fault.finding))
            return
        if self.cache is None:
            self._start(call, call.arrived_ns)
        else:
            self._try_cache(self.cache, call)

    def deliver(self, call: Call, response: Response) -> None:
        """Record a response, and pass it to the call's receiver."""
        if call.ended:
            return
        step, outputs = call.step, response.outputs
        at_ns = response.at_ns or monotonic_ns()
        codes = self._report_all(call, response) if response.error or response.warnings else ()
        if outputs is not None:
            facts = []
            for tensor in outputs:
                call.response_bytes += (size := len(tensor.data))
                facts.append((tensor.name, tensor.datatype, tensor.shape, size))
            if self.signature.decoupled:
                self.statistics.timings.add_response(step, at_ns)
            fact = ResponseFact(call.response_count, at_ns, tuple(facts), codes)
            folding.add_response(step, fact)
            step.response_count = call.response_count = call.response_count + 1
            step.response_bytes = call.response_bytes
        elif codes:
            folding.add_response(step, ResponseFact(call.response_count, at_ns, (), codes))
        if self.capture_recorder is not None:
            self.capture_recorder.responded(call, response)
        receiver = call.receiver
        if not response.final:
            receiver.respond(response)
            return
        if response.error is None and call.origin is None:
            for detector in self._detectors:
                try:
                    for finding in detector.inspect(call):
                        own = {"model": self.name, "version": self.version}
                        self.report(call, replace(finding, context=own | dict(finding.context)))
                except Exception as error:  # A bug in a detector must not spoil a good answer.
                    self.recorder.report_bug(error)
        if call.cache_key and self.cache and not codes and call.response_bytes <= MAX_ENTRY_BYTES:
            self.cache.put(call.cache_key, response)
        if call.response_bytes > _LARGE_ANSWER_BYTES and call.account and not call.parent:
            # A stream's earlier responses have left, so only one of average size is counted.
            call.account.expect_answer(call.response_bytes // call.response_count)
        self._end(call, response.error)
        receiver.respond(response)  # This comes first, so the client does not wait for the count.
        self._count(call, response.error or call.stream_error, at_ns)

    def cancel(self, call: Call, reason: Finding) -> None:
        """End a call without sending its receiver any further response."""
        if not call.ended:
            call.ended = True
            if call.execution is not None:
                call.execution.cancel()
            self._end(call, reason)
            self._count(call, reason, call.step.end_ns)

    def report(self, call: Call, finding: Finding) -> bool:
        """Put a finding in the call's trace. Returns False if it is muted, or another's fault."""
        if finding.code == NAN_OUTPUT.name and (call.ended or _was_given_nan(call)):
            return False
        return self.recorder.report(_with_call_path(finding, call), call.record, call.step)

    def _start(self, call: Call, now_ns: int) -> None:
        """Set `call.execution` and begin the work, or refuse the call with `call.fail`."""
        raise NotImplementedError

    def _blame_producer(self, call: Call, refusal: Finding) -> Finding:
        """Point a refusal at the model and the line that made the bad tensor, or made the call."""
        if call.origin is None:
            return refusal
        sources = call.origin.sources or {}
        if parent := call.parent:
            sources = {k: parent.model.first_source(v, parent.step) for k, v in sources.items()}
        try:
            validate_inputs(self.signature, call.input_facts, call.outputs, sources)
        except Fault as fault:
            refusal = with_misspelling(fault.finding, call.record)
        subject = (refusal.context.get("model"), refusal.context.get("tensor"))
        for warning in call.record.findings or ():
            context = warning.context
            if (context.get("model"), context.get("tensor")) == subject:
                return with_place_of(refusal, warning)
        return refusal.with_context(where=call.origin.where) if call.origin.where else refusal

    def _try_cache(self, cache: ResponseCache, call: Call) -> None:
        call.step.cache = "pending"
        try:
            parts = self.parts()
        except Fault as fault:
            call.fail(fault.finding)
            return
        # In one server, any reload starts afresh. Between servers, only the files can be compared.
        code = [(m.name, m.version, m.digest) if cache.is_shared else m.serial for m in parts]
        find_key(code, call, partial(self._look_up, cache, call))

    def _look_up(self, cache: ResponseCache, call: Call, key: bytes) -> None:
        if not call.ended:
            cache.look_up(key, partial(self._after_look_up, cache, call, key))

    def _after_look_up(
        self, cache: ResponseCache, call: Call, key: bytes, response: Response | None
    ) -> None:
        if call.ended:
            return
        statistics, now_ns = self.statistics, monotonic_ns()
        if response is None:
            call.cache_key, call.step.cache = key, "miss"
            statistics.cache_misses += 1
            statistics.cache_miss_ns += now_ns - call.arrived_ns
            if now_ns - call.arrived_ns > _NOTABLE_LOOK_UP_NS:
                begin_wait(call.step, "response_cache", call.arrived_ns)
                end_wait(call.step, "response_cache", now_ns)
            self._start(call, now_ns)
            return

        def look_up_again() -> None:
            end_wait(call.step, "backpressure", monotonic_ns())
            asyncio.get_running_loop().call_soon(self._look_up, cache, call, key)

        # A hit that backpressure holds back is looked up again, since it may have been evicted.
        if call.must_wait(look_up_again):
            begin_wait(call.step, "backpressure", now_ns)
        else:
            call.step.cache, call.rows = "hit", 0  # Triton counts no rows as inferred for a hit.
            statistics.cache_hits += 1
            statistics.cache_hit_ns += now_ns - call.arrived_ns
            call.respond(response)

    def _report_all(self, call: Call, response: Response) -> tuple[str, ...]:
        """Report a response's warnings and error, and return the codes of those that count."""
        if response.error is not None:
            call.stream_error = response.error = _with_call_path(response.error, call)
        findings = filter(None, [*(response.warnings or ()), response.error])
        return tuple(finding.code for finding in findings if self.report(call, finding))

    def _end(self, call: Call, error: Finding | None) -> None:
        step = call.step
        step.end_ns = end_ns = monotonic_ns()
        if error is not None:
            step.error = error.code
        if call.paused_since_ns:
            step.paused_ns += end_ns - call.paused_since_ns
        if step.fold_at:
            folding.fold_children(step)
        call.ended = True
        # The garbage collector does not track calls, so their reference cycles are broken here.
        call.inputs, call.receiver, call.execution = [], _NOBODY, None
        self.open_calls -= 1

    def _count(self, call: Call, error: Finding | None, finished_ns: int) -> None:
        """Add a call that has ended to the model's statistics."""
        statistics, step = self.statistics, call.step
        statistics.last_inference_wall_ns = call.record.wall_ns
        statistics.last_finished_ns = finished_ns
        if error is None:
            statistics.record_success(step, finished_ns, call.rows)
        else:
            statistics.record_failure(step, finished_ns, _failure_reason(error, step))


class _Nobody:
    """The receiver of a call that has ended."""

    def respond(self, response: Response) -> None:
        pass


_NOBODY = _Nobody()


def _with_call_path(finding: Finding, call: Call) -> Finding:
    """Copy a finding, which several requests may share, and add this call's path to it."""
    path = call.path()
    if known := finding.context.get("call_path"):
        if known[: len(path)] == path or path[-1] not in known:
            return finding
        # A batch's call to another model (BLS) was made under only one of the batch's requests.
        path += known[known.index(path[-1]) + 1 :]
    elif call.parent is None:
        return finding
    return finding.with_context(call_path=path)


def _failure_reason(error: Finding, step: Step) -> str:
    """Return the `reason` label that Triton gives to such a failure."""
    # A front end that dies takes its clients with it, which is no fault of the model's.
    if error.status == "CANCELLED" or error.code == FRONTEND_EXITED.name:
        return "CANCELED"
    if step.begun_ns or step.called_ns:  # A call in the model's own queue has only the second.
        return "BACKEND"
    return "REJECTED" if error.status == "UNAVAILABLE" else "OTHER"


def _was_given_nan(call: Call) -> bool:
    """Say whether the NaN came from elsewhere: from an input, or from a call that this one made."""
    blamed = call.model.recorder.models_blamed(NAN_OUTPUT.name, call.record)
    if any(step.model in blamed for child in call.step.children or () for step in child.walk()):
        return True
    return any(map(holds_nan, call.inputs))
