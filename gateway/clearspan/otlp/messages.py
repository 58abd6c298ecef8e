"""What the gateway and the sender say to each other over their pipes."""

from msgspec import Struct

from ..tracing.records import Record


class QueuedTrace(Struct, array_like=True):
    """A request that was chosen for export. The gateway sends the sender a list of these."""

    record: Record
    # This maps the span ID of each request that shared a batch with it to that one's trace ID.
    mates: dict[str, str]
    is_notable: bool  # It failed, was flagged or was slow.
    attempts: int = 0
    # An earlier attempt delivered these spans before it failed, so they are not sent again.
    delivered_span_ids: list[int] = []


class ExportProgress(Struct):
    """How far the sender has got with a list of traces.

    It sends one after each answer from the collector, so the gateway knows what was delivered even
    if the sender dies. Each one replaces those before it.
    """

    # This many traces, from the start of the list, need no further attempt.
    finished: int = 0
    # These two count the finished traces that were lost.
    unencodable: int = 0
    rejected: int = 0
    # These are the spans of the first unfinished trace that the collector has already answered for.
    delivered_span_ids: list[int] = []
    # This is what the collector said in a partial success, which must not be retried.
    partial_success: str = ""
    # This is why the sender gave up on the unfinished traces.
    failure: str = ""
    is_final: bool = False
