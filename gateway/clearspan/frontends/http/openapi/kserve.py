"""The operations of KServe v2 and of Triton's extensions.

A path stands also for its twin with `/versions/{version}`, where the server has one.
"""

from tritonclient.grpc import model_config_pb2, service_pb2

from clearspan_engines.protocol.openai import EVENT_STREAM
from clearspan_engines.protocol.tensors import DTYPES

from ...inference import MAX_RANK
from ...kserve_http import infer_format, management_format
from .operation import JSON, Operation
from .schemas import (
    ANY,
    BOOLEAN,
    BYTES,
    INTEGER,
    NUMBER,
    OBJECT,
    STRING,
    Schema,
    array,
    described,
    either,
    from_message,
    from_struct,
    mapping,
    nullable,
    one_of,
    record,
    text,
)

ERROR_FIELDS = {
    "code": text("The kind of fault. Match on this, since the wording may change."),
    "hint": text("What to do about it."),
    "context": described(OBJECT, "The evidence. Its keys depend on the code."),
    "trace_id": nullable(STRING),
    "span_id": described(nullable(STRING), "The ID that `clearspan why` takes."),
}
ERROR = record("Error", {"error": text("What went wrong.")} | ERROR_FIELDS)

_SCALAR = either(STRING, NUMBER, BOOLEAN)
_DATATYPE = one_of(DTYPES) | {"title": "Datatype"}
_SHAPE = array(INTEGER | {"minimum": 0}) | {"maxItems": MAX_RANK}
_BINARY_SIZE = {
    "binary_data_size": described(INTEGER, "The size of its data, which follows the JSON.")
}
_SHARED_MEMORY = {
    "shared_memory_region": text("The registered region that holds its data."),
    "shared_memory_offset": INTEGER,
    "shared_memory_byte_size": INTEGER,
}
_INPUT = from_struct(
    "InferInput",
    infer_format.InputEntry,
    datatype=_DATATYPE,
    shape=_SHAPE,
    data=described(array(ANY), "The elements in row-major order, flat or nested."),
    parameters=record("InferInputParameters", {}, _BINARY_SIZE | _SHARED_MEMORY),
)
_OUTPUT_PARAMETERS = {
    "binary_data": described(BOOLEAN, "Send its data after the JSON."),
    "classification": described(INTEGER, "Send this many top classes, as `SCORE:INDEX[:LABEL]`."),
}
_REQUESTED_OUTPUT = from_struct(
    "InferRequestedOutput",
    infer_format.RequestedEntry,
    parameters=record("InferRequestedOutputParameters", {}, _OUTPUT_PARAMETERS | _SHARED_MEMORY),
)
_REQUEST_PARAMETERS = {
    "sequence_id": either(INTEGER, STRING),
    "sequence_start": BOOLEAN,
    "sequence_end": BOOLEAN,
    "priority": described(INTEGER, "1 is the highest, and 0 is the model's default."),
    "timeout": described(INTEGER, "How long it may wait in the queue, in microseconds."),
    "binary_data_output": described(BOOLEAN, "Send the outputs' data after the JSON."),
}
_INFER_REQUEST = from_struct(
    "InferRequest",
    infer_format.InferHead,
    inputs=array(_INPUT),
    outputs=described(array(_REQUESTED_OUTPUT), "The outputs to send. The default is all."),
    parameters=record("InferParameters", {}, _REQUEST_PARAMETERS)
    | described(mapping(_SCALAR), "Any other parameter goes to the model."),
) | {"examples": [{"inputs": [{"name": "IN", "datatype": "INT32", "shape": [2], "data": [1, 2]}]}]}
_OUTPUT = from_struct(
    "InferOutput",
    infer_format.OutputEntry,
    datatype=_DATATYPE,
    shape=_SHAPE,
    data=described(array(ANY), "The elements, unless they are binary or in shared memory."),
    parameters=record("InferOutputParameters", _BINARY_SIZE),
)
_INFER_RESPONSE = from_struct(
    "InferResponse", infer_format.InferReply, outputs=array(_OUTPUT), parameters=mapping(_SCALAR)
)
_BINARY = {
    "application/octet-stream": described(
        BYTES, "The JSON, of Inference-Header-Content-Length bytes, and then each binary tensor."
    )
}
_GENERATE_REQUEST = record("GenerateRequest", {}, {"id": STRING, "parameters": OBJECT}) | described(
    mapping(ANY), "A field that is named after an input is that input. Any other is a parameter."
)
_GENERATE_RESPONSE = record(
    "GenerateResponse", {"model_name": STRING, "model_version": STRING}, {"id": STRING}
) | described(mapping(ANY), "Each output is a field. One with a single element is a scalar.")

_INDEX_ROW = record(
    "RepositoryIndexEntry",
    {"name": STRING},
    {
        "version": STRING,
        "state": text("READY, LOADING, UNLOADING or UNAVAILABLE. A model never loaded has none."),
        "reason": STRING,
    },
)
_LOAD_REQUEST = from_struct(
    "LoadRequest",
    management_format.ControlRequest,
    parameters=record("LoadParameters", {}, {"config": text("A config, as JSON in a string.")})
    | described(mapping(STRING), "A parameter `file:PATH` uploads that file, in base64."),
)
_UNLOAD_REQUEST = from_struct(
    "UnloadRequest",
    management_format.ControlRequest,
    parameters=record("UnloadParameters", {}, {"unload_dependents": BOOLEAN}),
)
_STATISTICS = {JSON: from_message(service_pb2.ModelStatisticsResponse.DESCRIPTOR)}
_REGIONS = {
    JSON: array(from_message(service_pb2.SystemSharedMemoryStatusResponse.RegionStatus.DESCRIPTOR))
}
_NO_REGIONS = {JSON: array(OBJECT) | {"maxItems": 0}}
_NO_CUDA = "There is no CUDA shared memory. The route is there for Triton's clients."

_TRACE_LEVEL = array(text("OFF, TIMESTAMPS or TENSORS."))
_TRACE_NUMBERS = ("trace_rate", "trace_count", "log_frequency")
_TRACE_SETTINGS = {
    JSON: record(
        "TraceSettings",
        {"trace_level": _TRACE_LEVEL}
        | dict.fromkeys((*_TRACE_NUMBERS, "trace_file", "trace_mode"), STRING),
    )
}
_TRACE_CHANGES = {
    JSON: record(
        "TraceSettingsUpdate",
        {},
        {"trace_level": nullable(_TRACE_LEVEL)}
        | dict.fromkeys(_TRACE_NUMBERS, nullable(either(STRING, INTEGER))),
    )
}
_TRACING = "They choose the healthy requests to export. Null undoes a change."
_LOG_FIELDS: Schema = dict.fromkeys(("log_info", "log_warning", "log_error"), BOOLEAN) | {
    "log_verbose_level": INTEGER,
    "log_format": one_of(("default", "ISO8601")),
}
_LOG_SETTINGS = {JSON: record("LogSettings", {"log_file": STRING} | _LOG_FIELDS)}

_MODEL = "/v2/models/{model}"
_SYSTEM, _CUDA = "/v2/systemsharedmemory", "/v2/cudasharedmemory"
PARAMETERS = {
    "model": "The model's name.",
    "version": "The model's version.",
    "name": "The region's name.",
}
OPERATIONS = {
    f"POST {_MODEL}/infer": Operation(
        "infer",
        "Run a model on tensors",
        {JSON: _INFER_RESPONSE} | _BINARY,
        {JSON: _INFER_REQUEST} | _BINARY,
        headers={
            "Inference-Header-Content-Length": "The length of the JSON before binary tensors. "
            "With 0, the whole body is the model's one input."
        },
    ),
    f"POST {_MODEL}/generate": Operation(
        "generate",
        "Run a model, with a JSON field for each tensor",
        {JSON: _GENERATE_RESPONSE},
        {JSON: _GENERATE_REQUEST},
    ),
    f"POST {_MODEL}/generate_stream": Operation(
        "generateStream",
        "Run a model, and stream its responses",
        {EVENT_STREAM: either(_GENERATE_RESPONSE, ERROR)},
        {JSON: _GENERATE_REQUEST},
        description="The response's schema is that of each event's `data`. A client that accepts "
        "`text/event-stream` gets even a model's first error as an event, with an error's status.",
    ),
    "GET /v2/health/live": Operation("serverLive", "Ask whether the server is live"),
    "GET /v2/health/ready": Operation(
        "serverReady", "Ask whether the server is ready", empty_statuses={"400": "It is not ready."}
    ),
    "GET /health": Operation(
        "health",
        "Ask whether the server is ready, as vLLM's probes do",
        empty_statuses={"503": "It is not ready."},
    ),
    f"GET {_MODEL}/ready": Operation("modelReady", "Ask whether a model is ready"),
    "GET /v2": Operation(
        "serverMetadata",
        "Get the server's name, version and extensions",
        {JSON: from_message(service_pb2.ServerMetadataResponse.DESCRIPTOR)},
    ),
    "GET /openapi.json": Operation("openapi", "Get this document", {JSON: OBJECT}),
    f"GET {_MODEL}": Operation(
        "modelMetadata",
        "Get a model's versions, inputs and outputs",
        {JSON: from_message(service_pb2.ModelMetadataResponse.DESCRIPTOR)},
    ),
    f"GET {_MODEL}/config": Operation(
        "modelConfig",
        "Get a model's config",
        {JSON: from_message(model_config_pb2.ModelConfig.DESCRIPTOR)},
    ),
    "GET /v2/models/stats": Operation("statistics", "Get every model's statistics", _STATISTICS),
    f"GET {_MODEL}/stats": Operation("modelStatistics", "Get a model's statistics", _STATISTICS),
    "POST /v2/repository/index": Operation(
        "repositoryIndex",
        "List the repository's models",
        {JSON: array(_INDEX_ROW)},
        {JSON: from_struct("IndexRequest", management_format.IndexRequest)},
        needs_body=False,
    ),
    "POST /v2/repository/models/{model}/load": Operation(
        "loadModel", "Load or reload a model", request={JSON: _LOAD_REQUEST}, needs_body=False
    ),
    "POST /v2/repository/models/{model}/unload": Operation(
        "unloadModel", "Unload a model", request={JSON: _UNLOAD_REQUEST}, needs_body=False
    ),
    f"GET {_SYSTEM}/status": Operation("listRegions", "List the shared-memory regions", _REGIONS),
    f"GET {_SYSTEM}/region/{{name}}/status": Operation("getRegion", "Get one region", _REGIONS),
    f"POST {_SYSTEM}/region/{{name}}/register": Operation(
        "registerRegion",
        "Register a region of a file in /dev/shm",
        request={JSON: from_struct("RegionRequest", management_format.RegionRequest)},
    ),
    f"POST {_SYSTEM}/unregister": Operation("unregisterRegions", "Unregister every region"),
    f"POST {_SYSTEM}/region/{{name}}/unregister": Operation(
        "unregisterRegion", "Unregister one region"
    ),
    f"GET {_CUDA}/status": Operation(
        "listCudaRegions", "List the CUDA regions", _NO_REGIONS, description=_NO_CUDA
    ),
    f"GET {_CUDA}/region/{{name}}/status": Operation(
        "getCudaRegion", "Get one CUDA region", description=_NO_CUDA, always_fails=True
    ),
    f"POST {_CUDA}/region/{{name}}/register": Operation(
        "registerCudaRegion", "Register a CUDA region", description=_NO_CUDA, always_fails=True
    ),
    f"POST {_CUDA}/unregister": Operation(
        "unregisterCudaRegions", "Unregister every CUDA region", _NO_REGIONS, description=_NO_CUDA
    ),
    f"POST {_CUDA}/region/{{name}}/unregister": Operation(
        "unregisterCudaRegion", "Unregister one CUDA region", _NO_REGIONS, description=_NO_CUDA
    ),
    "GET /v2/trace/setting": Operation("traceSettings", "Get the trace settings", _TRACE_SETTINGS),
    "POST /v2/trace/setting": Operation(
        "updateTraceSettings",
        "Change the trace settings",
        _TRACE_SETTINGS,
        _TRACE_CHANGES,
        needs_body=False,
        description=_TRACING,
    ),
    f"GET {_MODEL}/trace/setting": Operation(
        "modelTraceSettings", "Get a model's trace settings", _TRACE_SETTINGS
    ),
    f"POST {_MODEL}/trace/setting": Operation(
        "updateModelTraceSettings",
        "Change a model's trace settings",
        _TRACE_SETTINGS,
        _TRACE_CHANGES,
        needs_body=False,
        description=_TRACING,
    ),
    "GET /v2/logging": Operation("logSettings", "Get the log settings", _LOG_SETTINGS),
    "POST /v2/logging": Operation(
        "updateLogSettings",
        "Change the log settings",
        _LOG_SETTINGS,
        {JSON: record("LogSettingsUpdate", {}, _LOG_FIELDS)},
        needs_body=False,
    ),
}
