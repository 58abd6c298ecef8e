"""The operations of the debug API. docs/debug-api.md has the fields of the innermost objects."""

from typing import get_args

from clearspan_engines.findings.finding import Severity

from ....analysis.service.stats import FIELDS
from ....storage.captures import CaptureSummary
from ....tracing.records import Kind, Outcome
from .operation import JSON, Content, Operation
from .schemas import (
    BOOLEAN,
    BYTES,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    array,
    described,
    extended,
    from_struct,
    mapping,
    nullable,
    one_of,
    record,
    text,
)

# Not even a local caller may use these without the token.
TOKEN_ONLY = ("/debug/captures", "/debug/captures/{span_id}")

_STRINGS, _OBJECTS = array(STRING), array(OBJECT)
_INSTANT = described(INTEGER, "Nanoseconds since the Unix epoch.")
_VERSION = {"schema": described(INTEGER, "The version of the document's format.")}
_INCOMPLETE = {"incomplete": described(_STRINGS, "Why a store or a server could not be read.")}
_WINDOW = {"since_ns": _INSTANT, "until_ns": _INSTANT} | _INCOMPLETE
_EXTENT = {"first_ns": nullable(_INSTANT), "last_ns": nullable(_INSTANT)}
_PRIVATE = {"private": described(BOOLEAN, "Whether it has the parts that need the debug token.")}

_SUMMARY = record(
    "RequestSummary",
    {
        "span_id": text("The ID of the request's root span, which names this request alone."),
        **dict.fromkeys(("trace_id", "request_id", "client", "server", "caller"), STRING),
        "kind": one_of(get_args(Kind)),
        "route": STRING,
        "model": STRING,
        "status": one_of(get_args(Outcome)),
        "code": described(nullable(STRING), "The code of the finding that ended it."),
        "codes": _STRINGS,
        "start_ns": _INSTANT,
        "duration_ns": INTEGER,
        "responses": INTEGER,
    },
)
_FINDING = record(
    "Finding",
    {"code": STRING, "severity": one_of(get_args(Severity))}
    | {"message": STRING, "hint": STRING, "context": OBJECT},
    {"source": STRING, "traceback": STRING},
)
_COUNTED_FINDING = extended(
    "CountedFinding",
    _FINDING,
    {"count": INTEGER, "trace_id": STRING, "span_id": STRING}
    | {"first_ns": _INSTANT, "last_ns": _INSTANT},
    {"bursts": array(array(INTEGER)), "servers": _OBJECTS, "relayed_by": _OBJECTS},
)
_SPAN = record(
    "Span",
    {
        "span_id": STRING,
        "parent_id": nullable(STRING),
        "name": STRING,
        "start_ns": _INSTANT,
        "end_ns": nullable(_INSTANT),
        "status": text("`ok`, `error` or `running`."),
        "attributes": OBJECT,
        "events": array(
            record("SpanEvent", {"name": STRING, "time_ns": _INSTANT, "attributes": OBJECT})
        ),
        "links": _OBJECTS,
    },
)
_GROUP = record(
    "Group",
    {"key": STRING, "count": INTEGER, "errors": INTEGER},
    dict.fromkeys(("rate", "p50_ns", "p90_ns", "p99_ns", "mean_ns", "busy_ns"), nullable(NUMBER))
    | {"tokens": OBJECT, "trend": _OBJECTS, "callers": _STRINGS, **_EXTENT}
    | dict.fromkeys(("instances", "direct", "cancelled"), INTEGER)
    | dict.fromkeys(("busy", "critical_path_share", "queue_ns"), nullable(NUMBER)),
)
_CHANGES = array(
    record(
        "Change",
        {"kind": STRING, "time_ns": _INSTANT, "server": STRING},
        dict.fromkeys(("model", "version", "hash", "detail", "span_id"), nullable(STRING))
        | {"changed": _STRINGS, "config_diff": nullable(STRING)},
    )
)
_CAUSES = array(
    record(
        "Cause",
        dict.fromkeys(("kind", "model", "message", "hint"), STRING)
        | {"evidence": _STRINGS, "size_ns": NUMBER, "share": NUMBER}
        | {"since_ns": nullable(_INSTANT), "context": OBJECT, "example_ids": _STRINGS},
        {"until_ns": _INSTANT},
    )
)
_MODEL = record(
    "ModelState",
    {
        "model": STRING,
        "engine": nullable(STRING),
        "state": text("Such as `ready`, `down`, `loading`, `failed` or `unloaded`."),
        "versions": _OBJECTS,
        "failure": nullable(_FINDING),
        "restarts": INTEGER,
        "workers": _OBJECTS,
    },
    {"config": text("The config's text. It needs the token and the parameter `model`.")},
)
_RUNNING = extended(
    "RunningRequest",
    _SUMMARY,
    {"where": nullable(STRING), "steps": _OBJECTS, "more_steps": INTEGER},
    {"cold_start": described(BOOLEAN, "Whether it waits for its model to load on demand.")},
)


def _document(title: str, required: Schema, optional: Schema | None = None) -> Content:
    return {JSON: record(title, _VERSION | required, optional)}


PARAMETERS = {
    "id": "A span ID, a trace ID, the first four or more characters of one, or a request's own ID.",
    "span_id": "The request's whole span ID.",
    "model": "The model's name.",
    "since_ns": "The window's start, in nanoseconds since the Unix epoch.",
    "until_ns": "The window's end, in nanoseconds since the Unix epoch.",
    "limit": "The most entries to list.",
    "local": "Leave out the other servers that share this one's Redis.",
    "min_duration_ns": "Keep the requests that took at least this long.",
}
_LAST_HOUR = "The default window is the last hour."
OPERATIONS = {
    "GET /debug/traces": Operation(
        "listTraces",
        "List the running and the latest requests",
        _document("TraceList", {"traces": array(_SUMMARY)}, {"shared": BOOLEAN} | _INCOMPLETE),
        parameters={
            "model": "Keep the requests that used this model, directly or as a step.",
            "status": "Keep the requests with this outcome.",
            "code": "Keep the requests that have a finding with this code.",
            "client": "Keep this client's requests.",
            "kind": "Keep the requests of this kind.",
        },
    ),
    "GET /debug/traces/{id}": Operation(
        "getTrace",
        "Get one request's findings and spans",
        {
            JSON: extended(
                "Trace",
                _SUMMARY,
                _VERSION
                | _PRIVATE
                | {"tracestate": STRING, "more_matches": INTEGER}
                | {"findings": array(_FINDING), "spans": array(_SPAN)},
            )
        },
    ),
    "GET /debug/surroundings/{id}": Operation(
        "getSurroundings",
        "Get a request's baseline, its batch, and the requests that it queued behind",
        _document(
            "Surroundings",
            {"span_id": STRING, "usual": nullable(OBJECT), "change": nullable(OBJECT)}
            | {"steps": _OBJECTS},
        ),
        parameters={"start_ns": "The request's own `start_ns`, which speeds up the search."},
    ),
    "GET /debug/stats": Operation(
        "getStats",
        "Get the rate, errors and percentiles, grouped by a field",
        _document(
            "Stats",
            {"model": nullable(STRING), "by": STRING, "groups": array(_GROUP), "inputs": _STRINGS}
            | {"changes": _CHANGES, **_WINDOW, **_EXTENT},
        ),
        description=_LAST_HOUR,
        parameters={
            "model": "Count the calls to this model, and not clients' requests to all.",
            "by": f"The field to group by: one of {', '.join(FIELDS)}.",
        },
    ),
    "GET /debug/diagnosis": Operation(
        "getDiagnosis",
        "Find what is wrong with a service",
        _document(
            "Diagnosis",
            {
                "model": STRING,
                "verdict": one_of(("healthy", "problem", "too_few")),
                "causes": described(_CAUSES, "The largest comes first."),
                "ended": _CAUSES,
                "requests": nullable(_GROUP),
                "slowest": nullable(OBJECT),
                "changes": _CHANGES,
                "warnings": array(_COUNTED_FINDING),
                **dict.fromkeys(("time", "values", "value_jumps"), _OBJECTS),
                "last_request_ns": nullable(_INSTANT),
                **_WINDOW,
                **_PRIVATE,
            },
        ),
        description=_LAST_HOUR,
    ),
    "GET /debug/overview": Operation(
        "getOverview",
        "Get every model's figures",
        _document("Overview", {"groups": array(_GROUP), **_WINDOW, **_EXTENT}),
        description=_LAST_HOUR,
    ),
    "GET /debug/heatmap": Operation(
        "getHeatMap",
        "Count a model's requests by time and latency",
        _document(
            "HeatMap",
            {"model": STRING, "requests": nullable(_GROUP), "changes": _CHANGES, **_WINDOW}
            | dict.fromkeys(("time_edges_ns", "latency_edges_ns", "errors"), array(NUMBER))
            | {"counts": described(array(array(NUMBER)), "For each time, each latency's count.")},
        ),
        description=_LAST_HOUR,
    ),
    "GET /debug/selection": Operation(
        "getSelection",
        "Find what the requests in a region of the heat map have in common",
        _document(
            "Selection",
            {"model": STRING, "exact": BOOLEAN, "as_step": BOOLEAN, **_WINDOW}
            | {"selected": OBJECT, "others": OBJECT, "shared": _OBJECTS, "requests": _OBJECTS},
        ),
        description=_LAST_HOUR,
        parameters={
            "from_ns": "Keep the requests that ended at or after this instant.",
            "to_ns": "Keep the requests that ended before this instant.",
            "max_duration_ns": "Keep the requests that took less than this.",
            "failed": "Keep the requests that failed.",
        },
    ),
    "GET /debug/models": Operation(
        "listModelStates",
        "Get each model's state, workers and config",
        _document("ModelStates", {"server": STRING, "models": array(_MODEL)}),
    ),
    "GET /debug/findings": Operation(
        "listFindings",
        "List each distinct finding, with its count",
        _document(
            "FindingList", {"findings": array(_COUNTED_FINDING), "servers": _OBJECTS}, _INCOMPLETE
        ),
        parameters={"bursts": "Add when each one occurred, as `[first_ns, last_ns, count]`."},
    ),
    "GET /debug/running": Operation(
        "listRunning",
        "List the requests in progress, and each model's counters",
        _document(
            "RunningList",
            {"clock_ns": INTEGER, "requests": array(_RUNNING), "more_requests": INTEGER}
            | {"models": _OBJECTS, "servers": _OBJECTS},
            _INCOMPLETE,
        ),
    ),
    "GET /debug/captures": Operation(
        "listCaptures",
        "List the latest captures",
        _document(
            "CaptureList",
            {"mode": STRING, "captures": array(from_struct("CaptureSummary", CaptureSummary))},
        ),
    ),
    "GET /debug/captures/{span_id}": Operation(
        "getCapture", "Get a request's captured tensors", {"application/vnd.msgpack": BYTES}
    ),
    "GET /debug/ports": Operation(
        "getPorts", "Get the server's ports", _document("Ports", {"ports": mapping(INTEGER)})
    ),
}
