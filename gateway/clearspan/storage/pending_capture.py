"""Gathers the calls of one request, from which its `Capture` is made if it is worth keeping.

Tensors are kept by reference, and not copied. That is safe because their data is read-only: a
client's shared memory is copied when it is read, and a block of a worker's shared memory is not
reused while a view of it lives.
"""

from __future__ import annotations

from dataclasses import dataclass
from sys import getsizeof

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import total_bytes

from ..calls import Call
from ..mute_rules import MuteRule
from ..tracing.records import Record, Step, batch_mates
from .captures import Answers, Capture, CapturedCall, SequencePlace

_CALL_OVERHEAD_BYTES = 1024
# Each output counts as this much beyond its data, so that a stream of tiny ones is bounded too.
_OUTPUT_OVERHEAD_BYTES = 64


@dataclass(frozen=True, slots=True)
class CapturePolicy:
    """What the server's flags say to capture."""

    mode: str = "none"  # This is "none", "failures", "all", or a share such as "5%".
    calls_per_model: int = 1
    max_output_bytes: int = 1 << 20
    config_name: str = ""
    mutes: tuple[MuteRule, ...] = ()

    @property
    def healthy_share(self) -> float:
        return float(self.mode[:-1]) / 100 if self.mode.endswith("%") else float(self.mode == "all")


@dataclass(slots=True)
class _KeptCall:
    captured: CapturedCall
    step: Step  # This tells what became of the call.
    output_cost: int = 0


class PendingCapture:
    """The calls of a request that runs, or whose capture is not yet written."""

    def __init__(self, call: Call, place: SequencePlace | None, policy: CapturePolicy) -> None:
        self.record: Record = call.record
        self.is_sampled = False
        self.is_in_sequence = False
        self.explains_failure = False  # A batch mate failed, or a later request of its sequence.
        self.ended_at = 0.0
        self.size = 0
        self._policy = policy
        self._request = _KeptCall(_captured(call, place), call.step)
        self._by_number = {call.step.number: self._request}
        self._by_model: dict[str, list[_KeptCall]] = {}
        self._omitted: dict[str, int] = {}
        self._omitted_places: dict[int, SequencePlace] = {}
        self._shared: dict[str, CapturedCall] = {}

    def add_call(self, call: Call, place: SequencePlace | None) -> None:
        """Keep a call below the request, if its model has not had too many."""
        name = call.model.name
        kept = self._by_model.setdefault(name, [])
        if len(kept) < self._policy.calls_per_model:
            kept.append(self._keep(call, place))
            return
        self._omitted[name] = self._omitted.get(name, 0) + 1
        if place is not None:
            self._omitted_places[call.step.number] = place

    def add_shared_call(self, call: Call, callers: tuple[str, ...]) -> None:
        """Note a call that served this request, but belongs to another member of its batch."""
        if call.model.name not in self._shared:
            mention = self._shared[call.model.name] = _captured(call, None)
            mention.inputs, mention.responses, mention.callers = [], None, callers
            mention.kept_in = call.record.span_id

    def add_response(self, call: Call, response: Response) -> None:
        kept = self._by_number.get(call.step.number) or self._keep_if_first_blamed(call, response)
        if kept is None or not response.outputs:
            return
        captured, outputs = kept.captured, response.outputs
        captured.answers.add(outputs)
        size = total_bytes(outputs)
        captured.output_bytes += size
        if captured.responses is not None:
            kept.output_cost += size + _OUTPUT_OVERHEAD_BYTES * len(outputs)
            if kept.output_cost <= self._policy.max_output_bytes:
                captured.responses.append(list(outputs))
            else:
                captured.responses, kept.output_cost = None, 0

    def measure(self) -> None:
        """Work out `size`, which is about what the capture takes in memory."""
        self.size = 0
        for kept in self._by_number.values():
            self.size += _CALL_OVERHEAD_BYTES + total_bytes(kept.captured.inputs) + kept.output_cost
            for name, value in (kept.captured.options.parameters or {}).items():
                self.size += len(name) + getsizeof(value)

    def batch_mates(self) -> list[str]:
        """List the requests that shared a batch with any of this one's calls."""
        batches = (kept.step.batch for kept in self._by_number.values())
        return [id for batch in batches if batch for id in batch_mates(batch, self.record.span_id)]

    def predecessors(self) -> list[str]:
        """List the requests that came just before this one in its sequences."""
        places = (kept.captured.sequence for kept in self._by_number.values())
        return [place.previous for place in places if place and place.previous]

    def capture(self) -> Capture:
        record = self.record
        for kept in self._by_number.values():
            _copy_outcome(kept.step, record, kept.captured)
        steps, repeats = {}, []
        for name, calls in self._by_model.items():
            first = steps[name] = max((kept.captured for kept in calls), key=lambda c: c.blamed)
            repeats += [kept.captured for kept in calls if kept.captured is not first]
        models = {"", self._request.captured.model, *steps, *self._shared}
        return Capture(
            record.span_id,
            self._request.captured,
            streaming=not record.route.endswith(("/infer", "/generate", "/ModelInfer")),
            steps=steps,
            repeats=repeats,
            client=record.client,
            config_name=self._policy.config_name,
            muted=[rule.code for rule in self._policy.mutes if rule.model in models],
            omitted=self._omitted,
            shared=list(self._shared.values()),
            wall_ns=record.wall_ns,
            status=record.outcome,
            trace_id=record.trace_id,
            request_id=record.request_id,
            header_id=record.header_id,
        )

    def _keep(self, call: Call, place: SequencePlace | None) -> _KeptCall:
        kept = self._by_number[call.step.number] = _KeptCall(_captured(call, place), call.step)
        return kept

    def _keep_if_first_blamed(self, call: Call, response: Response) -> _KeptCall | None:
        """Let an omitted call that has a finding take the place of its model's last kept one."""
        place = self._omitted_places.get(call.step.number)
        if response.final:
            self._omitted_places.pop(call.step.number, None)
        others = self._by_model.get(call.model.name)
        if not call.step.flagged or not others or any(_is_blamed(each.step) for each in others):
            return None
        del self._by_number[others[-1].step.number]
        kept = others[-1] = self._keep(call, place)
        if call.response_count > (response.outputs is not None):
            kept.captured.responses, kept.captured.missed_responses = None, True
        return kept


def _captured(call: Call, place: SequencePlace | None) -> CapturedCall:
    model = call.model
    return CapturedCall(
        model.name,
        model.version,
        model.directory,
        model.signature.decoupled,
        call.inputs,
        call.outputs,
        call.options,
        Answers(),
        call.step.start_ns,
        callers=tuple(call.parent.path()) if call.parent else (),
        sequence=place,
        responses=[],
    )


def _copy_outcome(step: Step, record: Record, captured: CapturedCall) -> None:
    captured.blamed, captured.error = _is_blamed(step), step.error
    ended_it = record.error.code if record.error and record.outcome == "cancelled" else None
    captured.cancelled = step.error in (REQUEST_CANCELLED.name, ended_it)
    if step.batch is not None:
        captured.batch = step.batch.id
        captured.mates = batch_mates(step.batch, record.span_id)


def _is_blamed(step: Step) -> bool:
    return step.flagged or bool(step.error)
