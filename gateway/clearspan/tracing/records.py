"""What is recorded about a request. These structs are also the store's format.

A `Record` is one request. It holds a tree of `Step`s: one for the model that the client asked for,
and children for an ensemble's steps and for calls between models. Code on a request's path only
stamps times and small facts into these fields. `spans` interprets them later, when someone reads
the trace, and `folding` bounds their size. Tensor values are never recorded here.

The structs are encoded as arrays, so a new field goes at the end and has a default. Times are
monotonic nanoseconds, and 0 means "not yet". `Record.wall_ns` is the wall clock's reading at
`Record.start_ns`, which places all the others.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import Event
from clearspan_engines.protocol.structs import plain_writes
from clearspan_engines.protocol.tokens import TokenUsage

# This is a tensor's name, datatype, shape and size in bytes, and never its values. The shape's type
# is spelled out, because importing `Shape` would make every reader load numpy.
TensorFact = tuple[str, str, tuple[int, ...], int]
# This is the name, version and digest of a model on another server. Triton gives no digest.
ServedModel = tuple[str, str, str]
# "internal" is a model's call from outside any request. "event" is a finding with no request.
Kind = Literal["http", "grpc", "grpc_stream", "load", "internal", "event"]
# These kinds are requests that came in through a front end.
CLIENT_KINDS = frozenset(("http", "grpc", "grpc_stream"))
Outcome = Literal["ok", "flagged", "error", "cancelled", "running"]
_SPAN_ID_CHARS = 16


class ResponseFact(Struct, array_like=True, gc=False):
    """One response of a step: when it came, and the layout of its outputs."""

    index: int
    at_ns: int
    outputs: tuple[TensorFact, ...]
    codes: tuple[str, ...] = ()  # These are the codes of its error and its warnings.


class PaddingFact(Struct, array_like=True, gc=False, frozen=True):
    """A batch's padded inputs: the shape of a row of each, the elements sent, and those added."""

    shapes: dict[str, tuple[int, ...]]
    elements: int
    added: int


@plain_writes
class BatchFact(Struct, array_like=True, gc=False):
    """The batch in which a step ran. `size` counts requests, and `reason` says why it was sent."""

    id: int
    size: int
    rows: int
    reason: str
    # If several requests shared the batch, this is their root span IDs, concatenated.
    members: str = ""
    padding: PaddingFact | None = None


def batch_mates(batch: BatchFact, own_span_id: str) -> list[str]:
    """Return the root span IDs of the other requests in a batch."""
    starts = range(0, len(batch.members), _SPAN_ID_CHARS)
    members = dict.fromkeys(batch.members[start : start + _SPAN_ID_CHARS] for start in starts)
    return [span_id for span_id in members if span_id != own_span_id]


class Source(Struct, array_like=True, gc=False, frozen=True):
    """Where an ensemble got a step's input from. No model means the ensemble's own input."""

    model: str
    tensor: str


class Gate(Struct, array_like=True, gc=False, frozen=True):
    """A tensor that decided whether an ensemble's step ran, and the steps that could make it."""

    tensor: str
    positions: tuple[int, ...]  # These index the list of steps. An ensemble's input has none.


class Origin(Struct, array_like=True, gc=False, frozen=True):
    """Why a model was called, if not by the client."""

    kind: Literal["step", "call", "warmup"]
    position: int = -1  # This is the index in the ensemble's list of steps.
    sources: dict[str, Source] | None = None
    where: str = ""
    shared: bool = False  # A whole batch made the call, so each member's trace shows it.
    # A shared call's tokens count once, for the step that has this record's span ID and number.
    charged_to: tuple[str, int] | None = None
    condition: str = ""  # A conditional step has `TENSOR` or `!TENSOR`, as in the config.
    gate: Gate | None = None  # This is the condition's tensor.


class Skip(Struct, array_like=True, gc=False):
    """A step that an ensemble did not call, and how often that happened for one reason.

    The reason is "condition" if the step's own condition was not met. It is "unset" if the step
    needs the tensor of `gate`, and the steps that make it were skipped.
    """

    model: str
    position: int
    condition: str
    reason: Literal["condition", "unset"]
    gate: Gate
    count: int = 1


class TokenTotals(Struct, array_like=True, gc=False, frozen=True):
    """The tokens of one or more calls to language models. See `TokenUsage` for the counts."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    repeated_tokens: int = 0
    preemptions: int = 0
    sequences: int = 0
    prefill_ns: int = 0
    decode_ns: int = 0
    decode_steps: int = 0  # A sequence made this many tokens in `decode_ns`.
    slots: int = 0
    first_token_ns: int = 0  # Unlike the other times, this is an instant.


class Fold(Struct, array_like=True, gc=False):
    """A summary that stands for the repeats of a step that were not kept."""

    model: str
    position: int
    count: int = 0
    failed: int = 0
    total_ns: int = 0
    longest_ns: int = 0
    tokens: TokenTotals | None = None  # These include the tokens of the models below the repeats.


@plain_writes
class Step(Struct, array_like=True, gc=False):
    """One call of one model.

    It arrives at `start_ns`, and an instance takes it up at `begun_ns`. The model's code runs from
    `called_ns` to `returned_ns`. `output_ns` is the time then spent on its outputs, and the call
    ends at `end_ns`. A wait in the model's own queue makes `begun_ns` and `called_ns` that much
    later, so they may lie after `returned_ns`. During that wait, `begun_ns` is 0.
    """

    number: int  # This is unique within the record, and the step's span IDs derive from it.
    model: str
    version: str
    digest: str  # This is a hash of the model's config and code.
    start_ns: int
    inputs: tuple[TensorFact, ...]
    responses: list[ResponseFact]
    origin: Origin | None = None
    # For each stream above the step, this has the index of the response that it descends from.
    lineage: tuple[int, ...] = ()
    end_ns: int = 0
    error: str = ""  # This is the code of the finding that ended the step.
    flagged: bool = False
    cache: str = ""
    queued: bool = False  # This stays false for an ensemble, and for a call that was refused.
    instance: str = ""
    batch: BatchFact | None = None
    batching_ns: int = 0  # This is the part of its wait during which an instance was free.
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
    fold_at: int = 0  # The children are folded again when there are more than this.
    # A remote step lists the models that the other server ran for it, outermost first.
    served_by: tuple[ServedModel, ...] = ()
    tokens: TokenUsage | None = None  # Only a language model's engine gives this.
    # A remote step has the tokens that the other server counted for it.
    served_tokens: TokenTotals | None = None
    # A skipped step is no call, so it is listed here and not among an ensemble's children.
    skips: list[Skip] | None = None

    def walk(self) -> Iterator["Step"]:
        """Yield this step and all below it, parents first."""
        yield self
        for child in self.children or ():
            yield from child.walk()


@plain_writes
class Record(Struct, array_like=True, gc=False):
    """One request, model load or stray finding, with its steps and its findings."""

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
    status: str = ""  # This is in the protocol's own terms, such as "200" or "UNAVAILABLE".
    error: Finding | None = None
    findings: list[Finding] | None = None
    events: list[Event] | None = None
    link: str = ""  # This is the `traceparent` of the gRPC stream that carried the request.
    sampled: bool = True
    step_count: int = 0
    stored: bool = False
    captured: bool = False
    deadline_ns: int = 0  # The client stops waiting at this time, if it gave a deadline.
    revision: int = 0  # This counts how often it was stored. Of several copies, the highest wins.
    server: str = ""  # This names the server that made the record.
    client: str = ""  # This names who sent the request, if the server was told how to know.
    # If another clearspan passed the request on to this one, this is that server's name.
    caller: str = ""
    # This is the header `X-Request-Id`. It is also the `request_id` of a request that gave none.
    header_id: str = ""
    tracestate: str = ""  # This is the W3C header that came with the `traceparent`.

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
        """Yield every step, parents first."""
        for step in self.steps:
            yield from step.walk()
