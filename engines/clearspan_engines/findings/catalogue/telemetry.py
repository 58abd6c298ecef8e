"""Traces that do not reach the operator's tools."""

from ..finding import Code

EXPORT_FAILING = Code(
    "export_failing",
    "warning",
    "UNAVAILABLE",
    "The OpenTelemetry collector cannot be reached, or refuses the traces.",
    "Serving and the trace store are not affected. Failed, flagged and slow requests are tried "
    "five times, and healthy ones once; `clearspan_traces_dropped_total` counts those that were "
    "lost. A common cause is the wrong port for the protocol: 4318 is HTTP, and 4317 is gRPC.",
)
SEARCH_INCOMPLETE = Code(
    "search_incomplete",
    "error",
    "UNAVAILABLE",
    "A request was not found, but one of the trace stores could not be searched.",
    "The request may still be recorded. The message names the store and the reason: Redis is "
    "down, another process has the SQLite file locked, or the file cannot be read.",
)
