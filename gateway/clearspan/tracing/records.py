"""What is recorded about a request. These structs are also the store's format.

They are encoded as arrays, so a new field goes at the end and has a default. Times are monotonic;
`Record.wall_ns` anchors them.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event
from clearspan_engines.protocol.structs import plain_writes

# Name, datatype, shape and bytes. Never values. Importing `Shape` would make readers load numpy.
TensorFact = tuple[str, str, tuple[int, ...], int]
# "internal" is a model's call from outside any request. "event" is a finding with no request.
Kind = Literal["http", "grpc", "grpc_stream", "load", "internal", "event"]
Outcome = Literal["ok", "flagged", "error", "cancelled", "running"]


class ResponseFact(Struct, array_like=True, gc=False):
    index: int
    at_ns: int
    outputs: tuple[TensorFact, ...]
    codes: tuple[str, ...] = ()  # of its error and its warnings


@plain_writes
class BatchFact(Struct, array_like=True, gc=False):
    id: int
    size: int
    rows: int
    reason: str
    members: str = ""  # their root span ids, run together, if there are several


class Source(Struct, array_like=True, gc=False, frozen=True):
    """Where an ensemble got a step's input from. No model means the ensemble's own input."""

    model: str
    tensor: str


class Origin(Struct, array_like=True, gc=False, frozen=True):
    """Why a model was called, if not by the client."""

    kind: Literal["step", "call", "warmup"]
    position: int = -1  # in the ensemble's list of steps
    sources: dict[str, Source] | None = None
    where: str = ""
    shared: bool = False  # a batch made the call, so each member shows it


class Fold(Struct, array_like=True, gc=False):
    """Stands for the repeats of a step that were not kept."""

    model: str
    position: int
    count: int = 0
    failed: int = 0
    total_ns: int = 0
    longest_ns: int = 0


@plain_writes
class Step(Struct, array_like=True, gc=False):
    """One call of one model."""

    number: int  # within the record; its span ids derive from this
    model: str
    version: str
    digest: str  # of the model's config and code
    start_ns: int
    inputs: tuple[TensorFact, ...]
    responses: list[ResponseFact]
    origin: Origin | None = None
    lineage: tuple[int, ...] = ()  # for each stream above it, the response that it descends from
    end_ns: int = 0
    error: str = ""  # the code of the finding that ended it
    flagged: bool = False
    cache: str = ""
    queued: bool = False  # it went to an engine's queue: not so an ensemble, or a refusal
    instance: str = ""
    batch: BatchFact | None = None
    batching_ns: int = 0  # the part of its wait during which an instance was free
    begun_ns: int = 0
    called_ns: int = 0
    returned_ns: int = 0
    output_ns: int = 0
    response_count: int = 0
    response_bytes: int = 0
    longest_gap_ns: int = 0
    paused_ns: int = 0
    events: list[Event] | None = None
    dropped_events: int = 0
    children: "list[Step] | None" = None
    folds: list[Fold] | None = None
    fold_at: int = 0  # the number of children at which to fold them again

    def walk(self) -> Iterator["Step"]:
        yield self
        for child in self.children or ():
            yield from child.walk()


@plain_writes
class Record(Struct, array_like=True, gc=False):
    span_id: str
    trace_id: str
    kind: Kind
    route: str
    model: str
    wall_ns: int
    start_ns: int
    steps: list[Step]
    parent_id: str = ""
    request_id: str = ""
    end_ns: int = 0
    status: str = ""  # as its protocol put it: "200", "UNAVAILABLE"
    error: Finding | None = None
    findings: list[Finding] | None = None
    events: list[Event] | None = None
    link: str = ""  # the traceparent of the gRPC stream that carried it
    sampled: bool = True
    step_count: int = 0
    stored: bool = False
    captured: bool = False
    deadline_ns: int = 0  # when its client will stop waiting, if it said
    revision: int = 0  # how often it has been stored; of several copies, the last counts

    @property
    def outcome(self) -> Outcome:
        if not self.end_ns:
            return "running"
        if self.error is not None:
            return "cancelled" if self.error.status == "CANCELLED" else "error"
        flagged = self.findings and any(finding.severity != "info" for finding in self.findings)
        return "flagged" if flagged else "ok"

    @property
    def end_wall_ns(self) -> int:
        return self.wall_ns + max(0, self.end_ns - self.start_ns)

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.walk()
