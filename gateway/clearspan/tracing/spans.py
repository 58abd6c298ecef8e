"""Turns a record into spans. The names of its spans and their attributes are spelled here."""

from collections.abc import Iterator
from math import prod
from time import monotonic_ns
from typing import Any

from msgspec.structs import asdict

from clearspan_engines.protocol.events import Event

from . import token_times, waits
from .cold_starts import COLD_START, cold_starts, wait_end_ns
from .ids import inner_span_id, parse_traceparent
from .records import (
    BatchFact,
    Fold,
    Record,
    Skip,
    Source,
    Step,
    TensorFact,
    TokenTotals,
    batch_mates,
)

Span = dict[str, Any]
_MODEL_QUEUE_NS = "clearspan.queue.model_queue_ns"
# These show what a model printed and how its code is built, so they need the debug token.
PRIVATE_EVENTS = ("log", "profile")
# These become spans or attributes, and so are not shown as events too.
_CONVERTED_EVENTS = (
    "span",
    COLD_START,
    waits.WAIT_EVENT,
    waits.FIRST_USE_EVENT,
    waits.SHAPE_SPLIT_EVENT,
)


def spans_of(record: Record, *, private: bool) -> list[Span]:
    """Return a record's spans, parents first. `private` adds what models printed or logged."""
    return list(_SpanBuilder(record, private).all())


def tensor_document(fact: TensorFact, source: Source | None = None) -> dict[str, Any]:
    """Describe a tensor in JSON, with the step that produced it if `source` is given."""
    name, datatype, shape, size = fact
    document = {"name": name, "datatype": datatype, "shape": list(shape), "bytes": size}
    if source is not None:
        document |= {"producer": source.model or None, "producer_tensor": source.tensor}
    return document


class _SpanBuilder:
    def __init__(self, record: Record, private: bool) -> None:
        self._record = record
        self._private = private
        self._to_wall_ns = record.wall_ns - record.start_ns

    def all(self) -> Iterator[Span]:
        record = self._record
        links = []
        if stream := parse_traceparent(record.link):
            links.append({"trace_id": stream.trace_id, "span_id": stream.span_id})
        yield self._span(
            (record.span_id, record.parent_id),
            f"POST {record.route}" if record.kind == "http" else record.route,
            (record.start_ns, record.end_ns),
            record.error.code if record.error else "",
            self._root_attributes(),
            self._events(record.events),
            links,
        )
        yield from self._cold_starts(record, 0, record.span_id)
        for step in record.steps:
            yield from self._step(step, record.span_id)

    def _root_attributes(self) -> dict[str, Any]:
        record = self._record
        attributes: dict[str, Any] = {
            "clearspan.span.kind": "request",
            "clearspan.request.kind": record.kind,
            "clearspan.request.model": record.model,
            "clearspan.request.id": record.request_id,
            "clearspan.request.header_id": record.header_id,
            "clearspan.request.client": record.client,
            "clearspan.request.caller": record.caller,
            "clearspan.server": record.server,
            "clearspan.request.outcome": record.outcome,
            "clearspan.request.captured": record.captured or None,
        }
        if record.deadline_ns:
            attributes["clearspan.request.deadline_ns"] = record.deadline_ns - record.start_ns
        if record.kind == "http":
            attributes |= {"http.request.method": "POST", "http.route": record.route}
            if record.status.isdigit():
                attributes["http.response.status_code"] = int(record.status)
        elif record.kind in ("grpc", "grpc_stream"):
            attributes |= {"rpc.system.name": "grpc", "rpc.method": record.route}
            attributes["rpc.status_code"] = record.status
        return attributes

    def _step(self, step: Step, parent_id: str) -> Iterator[Span]:
        span_id = self._id(step, "model")
        events = self._events(step.events) + [
            {
                "name": "response",
                "time_ns": response.at_ns + self._to_wall_ns,
                "attributes": {
                    "index": response.index,
                    "outputs": [tensor_document(fact) for fact in response.outputs],
                    "bytes": sum(fact[3] for fact in response.outputs),
                    "codes": list(response.codes),
                },
            }
            for response in step.responses
        ]
        events.sort(key=lambda event: event["time_ns"])
        times = (step.start_ns, step.end_ns)
        attributes = _model_attributes(step)
        yield self._span((span_id, parent_id), step.model, times, step.error, attributes, events)
        if step.queued:
            yield from self._stages(step, span_id)
        if step.events:
            yield from self._own_spans(step, span_id)
            yield from self._cold_starts(step, step.number, span_id)
        for child in step.children or ():
            yield from self._step(child, span_id)

    def _stages(self, step: Step, parent_id: str) -> Iterator[Span]:
        """Yield a step's `queue` span and, if it began to run, its `execute` span."""
        executed = _execution_times(step)
        waited_until_ns = executed[0] if executed else step.begun_ns or step.end_ns
        waited_until_ns = min(waited_until_ns, step.end_ns or waited_until_ns)
        shares, batching_ns = waits.queue_waits(step)
        queue: dict[str, Any] = {"clearspan.span.kind": "queue"}
        queue["clearspan.queue.batching_ns"] = batching_ns
        queue |= {f"clearspan.queue.{reason}_ns": ns for reason, ns in shares.items()}
        queue |= self._model_queue_attributes(step)
        if waited_until_ns:
            known_ns = batching_ns + sum(shares.values()) + queue.get(_MODEL_QUEUE_NS, 0)
            queue["clearspan.queue.busy_ns"] = max(0, waited_until_ns - step.start_ns - known_ns)
        ids = (self._id(step, "queue"), parent_id)
        error = "" if step.begun_ns else step.error
        yield self._span(ids, "queue", (step.start_ns, waited_until_ns), error, queue)
        if executed is None or step.batch is None:
            return
        yield self._span(
            (self._id(step, "execute"), parent_id),
            "execute",
            executed,
            step.error,
            {
                "clearspan.span.kind": "execute",
                "clearspan.batch.id": step.batch.id,
                "clearspan.batch.size": step.batch.size,
                "clearspan.batch.rows": step.batch.rows,
                "clearspan.batch.reason": step.batch.reason,
                "clearspan.execute.input_ns": max(0, step.called_ns - step.begun_ns),
                "clearspan.execute.output_ns": step.output_ns,
                "clearspan.execute.first_use": waits.has_event(step, waits.FIRST_USE_EVENT) or None,
                **_padding_attributes(step, step.batch),
            },
            links=[{"span_id": id} for id in batch_mates(step.batch, self._record.span_id)],
        )

    def _model_queue_attributes(self, step: Step) -> dict[str, Any]:
        if not (intervals := waits.model_queue_waits(step)):
            return {}
        to_wall_ns, now_ns = self._to_wall_ns, monotonic_ns()
        return {
            _MODEL_QUEUE_NS: sum((end or now_ns) - start for start, end in intervals),
            "clearspan.queue.model_queue_waits": [
                {"start_ns": start + to_wall_ns, "end_ns": end + to_wall_ns if end else None}
                for start, end in intervals
            ],
        }

    def _own_spans(self, step: Step, step_id: str) -> Iterator[Span]:
        """Yield the spans that an engine or a model made, outer ones first."""
        executed = _execution_times(step)
        has_own_queue = waits.find_wait(step, "model_queue") is not None
        # An engine ends a cancelled call's spans when it hears of that, which is after the call.
        limit_ns = step.end_ns if has_own_queue or step.tokens else 0
        events = [event for event in step.events or () if event.name == "span"]
        events.sort(key=lambda event: (event.at_ns, -event.attributes["end_ns"]))
        seen = set()
        for number, event in enumerate(events):
            span = event.attributes
            span_id = span.get("id") or self._id(step, f"own/{number}")
            seen.add(span_id)
            ours = {"clearspan.span.kind": "inner", "clearspan.shared": event.shared or None}
            times = (event.at_ns, span["end_ns"])
            if limit_ns:
                times = (min(times[0], limit_ns), min(times[1], limit_ns))
            # `execute` begins late by the time in the model's own queue, so it may not hold a span.
            is_executing = executed and (not has_own_queue or _holds(executed, times))
            parent_id = self._id(step, "execute") if is_executing else step_id
            yield self._span(
                (span_id, span["parent"] if span.get("parent") in seen else parent_id),
                span["name"],
                times,
                span.get("error", ""),
                span["attributes"] | ours,
            )

    def _cold_starts(self, trace: Record | Step, number: int, parent_id: str) -> Iterator[Span]:
        """Yield a span for each wait for a model that was loading on demand."""
        for index, event in enumerate(cold_starts(trace)):
            span_id = inner_span_id(self._record.span_id, number, f"{COLD_START}/{index}")
            facts = event.attributes
            attributes = {
                f"clearspan.cold_start.{key}": facts[key]
                for key in ("model", "reason", "load_span_id")
            }
            attributes["clearspan.span.kind"] = COLD_START
            times = (event.at_ns, wait_end_ns(event, trace))
            yield self._span((span_id, parent_id), COLD_START, times, "", attributes)

    def _events(self, events: list[Event] | None) -> list[dict[str, Any]]:
        return [
            {
                "name": event.name,
                "time_ns": event.at_ns + self._to_wall_ns,
                "attributes": event.attributes | ({"shared": True} if event.shared else {}),
            }
            for event in events or ()
            if event.name not in _CONVERTED_EVENTS
            and (self._private or event.name not in PRIVATE_EVENTS)
        ]

    def _id(self, step: Step, role: str) -> str:
        return inner_span_id(self._record.span_id, step.number, role)

    def _span(
        self,
        ids: tuple[str, str],
        name: str,
        times: tuple[int, int],
        error: str,
        attributes: dict[str, Any],
        events: list[dict[str, Any]] | None = None,
        links: list[dict[str, Any]] | None = None,
    ) -> Span:
        start_ns, end_ns = times
        attributes["error.type"] = error
        return {
            "span_id": ids[0],
            "parent_id": ids[1] or None,
            "name": name,
            "start_ns": start_ns + self._to_wall_ns,
            "end_ns": end_ns + self._to_wall_ns if end_ns else None,
            "status": "running" if not end_ns else "error" if error else "ok",
            "attributes": {key: v for key, v in attributes.items() if v is not None and v != ""},
            "events": events or [],
            "links": links or [],
        }


def _execution_times(step: Step) -> tuple[int, int] | None:
    """Return the start and end of a step's `execute` span, or None if it has none."""
    if not step.begun_ns or step.batch is None:
        return None
    if not step.end_ns:
        return step.begun_ns, 0
    # A decoupled model works on after `execute` has returned.
    last_ns = step.responses[-1].at_ns if step.responses else 0
    worked_ns = max(step.returned_ns + step.output_ns, last_ns)
    if step.error or step.response_count != 1 or not step.returned_ns:
        worked_ns = step.end_ns
    begun_ns = min(step.begun_ns, step.end_ns)
    return begun_ns, max(begun_ns, min(worked_ns, step.end_ns))


def _padding_attributes(step: Step, batch: BatchFact) -> dict[str, Any]:
    """Say how much of a batch's padded inputs, and of this step's part of them, was padding."""
    if (padding := batch.padding) is None:
        return {}
    sent = {name: shape for name, _, shape, _ in step.inputs if name in padding.shapes}
    padded = {name: (shape[0], *padding.shapes[name]) for name, shape in sent.items()}
    own, own_padded = (sum(map(prod, shapes.values())) for shapes in (sent, padded))
    return {
        "clearspan.batch.padding_elements": padding.added,
        "clearspan.batch.padding_share": padding.added / max(1, padding.elements + padding.added),
        "clearspan.execute.padding_share": (own_padded - own) / max(1, own_padded),
        "clearspan.execute.padded_inputs": [
            {"name": name, "shape": list(shape), "padded_shape": list(padded[name])}
            for name, shape in sent.items()
            if shape != padded[name]
        ]
        or None,
    }


def _holds(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= (outer[1] or inner[1])


def _token_attributes(step: Step) -> dict[str, Any]:
    """Describe a step's tokens, which for a remote step are those that its server counted.

    The engine's own span has the `gen_ai.usage.*` attributes. Backends add those up over a trace,
    so these have other names.
    """
    if (usage := step.tokens or step.served_tokens) is None:
        return {}
    if isinstance(usage, TokenTotals):
        prefill_ns, decode_ns = usage.prefill_ns or None, usage.decode_ns or None
        each_ns = usage.decode_ns // usage.decode_steps if usage.decode_steps else None
    else:
        prefill_ns, decode_ns = token_times.prefill_ns(usage), token_times.decode_ns(usage) or None
        each_ns = token_times.time_per_output_token_ns(usage)
    return {
        "clearspan.tokens.input": usage.input_tokens,
        "clearspan.tokens.output": usage.output_tokens,
        "clearspan.tokens.cached": usage.cached_tokens,
        "clearspan.tokens.repeated": usage.repeated_tokens,
        "clearspan.tokens.sequences": usage.sequences,
        "clearspan.tokens.preemptions": usage.preemptions,
        "clearspan.tokens.slots": usage.slots or None,
        "clearspan.tokens.first_ns": token_times.time_to_first_token_ns(step),
        "clearspan.tokens.prefill_ns": prefill_ns,
        "clearspan.tokens.decode_ns": decode_ns,
        "clearspan.tokens.per_output_ns": each_ns,
    }


def _fold_document(fold: Fold) -> dict[str, Any]:
    document = asdict(fold)
    if totals := document.pop("tokens"):
        document |= {"input_tokens": totals.input_tokens, "output_tokens": totals.output_tokens}
    return document


def _skip_document(skip: Skip) -> dict[str, Any]:
    return {
        "model": skip.model,
        "position": skip.position,
        "condition": skip.condition or None,
        "reason": skip.reason,
        "tensor": skip.gate.tensor,
        "producer_positions": list(skip.gate.positions),
        "count": skip.count,
    }


def _model_attributes(step: Step) -> dict[str, Any]:
    origin = step.origin
    sources = (origin and origin.sources) or {}
    attributes: dict[str, Any] = {
        "clearspan.span.kind": "model",
        "clearspan.model": step.model,
        "clearspan.model.version": step.version,
        "clearspan.model.hash": step.digest,
        "clearspan.model.instance": step.instance,
        "clearspan.inputs": [tensor_document(fact, sources.get(fact[0])) for fact in step.inputs],
        "clearspan.responses.count": step.response_count,
        "clearspan.responses.bytes": step.response_bytes,
        "clearspan.responses.longest_gap_ns": step.longest_gap_ns or None,
        "clearspan.responses.paused_ns": step.paused_ns or None,
        "clearspan.responses.held_ns": waits.response_order_ns(step) or None,
        "clearspan.events.dropped": step.dropped_events or None,
        "clearspan.cache": step.cache,
        "clearspan.lineage": list(step.lineage) or None,
    }
    if step.cache and not step.queued:  # A cache hit has no queue span to show its wait.
        attributes["clearspan.backpressure_ns"] = waits.queue_waits(step)[0].get("backpressure")
    if step.responses:
        last = next((fact for fact in reversed(step.responses) if fact.outputs), step.responses[0])
        attributes["clearspan.outputs"] = [tensor_document(fact) for fact in last.outputs]
        attributes["clearspan.responses.first_ns"] = step.responses[0].at_ns - step.start_ns
    if origin is not None:
        attributes["clearspan.origin"] = origin.kind
        attributes["clearspan.origin.where"] = origin.where
        attributes["clearspan.origin.shared"] = origin.shared or None
        attributes["clearspan.step.position"] = origin.position if origin.position >= 0 else None
        if origin.gate is not None:
            attributes["clearspan.step.condition"] = origin.condition
            attributes["clearspan.step.condition_positions"] = list(origin.gate.positions) or None
    if step.skips:
        attributes["clearspan.skipped"] = [_skip_document(skip) for skip in step.skips]
    if step.served_by:
        attributes["clearspan.served_by"] = [
            {"model": model, "version": version, "hash": digest}
            for model, version, digest in step.served_by
        ]
    if step.folds:
        attributes["clearspan.folded"] = [_fold_document(fold) for fold in step.folds]
    return attributes | _token_attributes(step)
