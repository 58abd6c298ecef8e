"""Reports a model that is stuck now. This is no finder, since a stuck request has no sample yet."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clearspan_engines.findings.catalogue.workers import STALL
from clearspan_engines.findings.finding import Finding

from .... import wording
from ....tracing.records import Record, Step
from ....tracing.schema import Document
from .base import MAX_EXAMPLES


class Stall(NamedTuple):
    """A running request in which a model has stopped making progress."""

    span_id: str
    wall_ns: int
    age_ns: int
    finding: Finding


def stalls_among(running: Iterable[Record], model: str, now_ns: int) -> list[Stall]:
    """List the stalled requests in which a model takes part. `now_ns` is the monotonic time."""
    return [
        Stall(record.span_id, record.wall_ns, now_ns - record.start_ns, finding)
        for record in running
        for finding in record.findings or ()
        if finding.code == STALL.name
        and any(step.model == model and not step.end_ns for step in record.walk())
        and any(map(_is_still_stalled, record.walk()))
    ]


def _is_still_stalled(step: Step) -> bool:
    """Say whether a step has stalled and not answered since. Its finding stays either way."""
    answered_ns = step.end_ns or (step.responses[-1].at_ns if step.responses else 0)
    stalls = (event for event in step.events or () if event.attributes.get("code") == STALL.name)
    return any(event.at_ns > answered_ns for event in stalls)


def stall_causes(stalls: Sequence[Stall]) -> Iterator[Document]:
    """Yield a cause for each model that is stuck, in the form that `Cause.document` gives."""
    by_model: dict[str, list[Stall]] = {}
    for stall in sorted(stalls, key=lambda stall: stall.wall_ns):
        by_model.setdefault(str(stall.finding.context.get("model", "")), []).append(stall)
    for model, (oldest, *others) in by_model.items():
        where = oldest.finding.context.get("where")
        yield {
            "kind": "stall",
            "model": model,
            "message": oldest.finding.message,
            "hint": "`clearspan ps` shows the line that it is on, and the requests that wait",
            "size_ns": 0,
            "share": 1.0,
            "since_ns": oldest.wall_ns,
            "evidence": [f"a request has been running for {wording.duration(oldest.age_ns)}"],
            "context": {"where": where} if where else {},
            "example_ids": [stall.span_id for stall in (oldest, *others)][:MAX_EXAMPLES],
        }
