"""Requests that are refused, given up or held up."""

from ..finding import Code

MALFORMED_REQUEST = Code(
    "malformed_request",
    "error",
    "INVALID_ARG",
    "The request is not valid in its wire format.",
    "The message says which field, header or byte is at fault. Tensor values are never quoted.",
)
UNKNOWN_ROUTE = Code(
    "unknown_route",
    "error",
    "NOT_FOUND",
    "No endpoint has this path and method.",
    "Inference is `POST /v2/models/NAME/infer`, `generate` or `generate_stream`.",
)
WRONG_PROTOCOL = Code(
    "wrong_protocol",
    "warning",
    "INVALID_ARG",
    "A client came to the wrong port, or disagrees with its port about TLS.",
    "HTTP, gRPC and metrics each have a port, and the finding names the right one as the server "
    "sees it. A container or a proxy may publish it under another number. `peer` is the latest "
    "such client's address. A probe that only opens a connection is not reported.",
)
UNKNOWN_MODEL = Code(
    "unknown_model",
    "error",
    "NOT_FOUND",
    "No such model or version is loaded.",
    "The finding gives the nearest name, or the versions that are served.",
)
MODEL_UNAVAILABLE = Code(
    "model_unavailable",
    "error",
    "UNAVAILABLE",
    "The model exists but cannot serve now.",
    "It is loading, it failed to load, or its workers are being restarted. After a failed load "
    "the message repeats the root cause.",
)
UNKNOWN_TENSOR = Code(
    "unknown_tensor",
    "error",
    "INVALID_ARG",
    "The request names an input or output that the model does not have.",
    "The finding lists the model's names, and the nearest one.",
)
INPUT_MISSING = Code(
    "input_missing",
    "error",
    "INVALID_ARG",
    "The request lacks a required input.",
    "Only inputs marked `optional: true` in the config may be left out.",
)
INPUT_MISMATCH = Code(
    "input_mismatch",
    "error",
    "INVALID_ARG",
    "An input's datatype, shape or number of rows does not fit the model.",
    "With `max_batch_size` above 0, every input has one more dimension in front of its `dims`: "
    "the rows of the batch, the same for all inputs and at most `max_batch_size`.",
)
UNARY_CALL_TO_STREAM = Code(
    "unary_call_to_stream",
    "error",
    "INVALID_ARG",
    "A call that holds one response got several from a decoupled model.",
    "One decoupled step makes its whole ensemble decoupled. A unary call works while there is at "
    "most one response; more need `ModelStreamInfer` or `generate_stream`.",
)
REQUEST_CANCELLED = Code(
    "request_cancelled",
    "info",
    "CANCELLED",
    "The client gave up, or its deadline passed.",
    "Queued work is dropped, and running models see `is_cancelled()`, in every step.",
)
REQUEST_TOO_LARGE = Code(
    "request_too_large",
    "error",
    "TOO_LARGE",
    "The request is past a size limit.",
    "The message names the limit and its value.",
)
OVERLOADED = Code(
    "overloaded",
    "error",
    "UNAVAILABLE",
    "The open requests already hold as many bytes as they may.",
    "The budgets are `--max-model-inflight-bytes` for each model and `--max-inflight-bytes` for "
    "all. The request never ran, so it is safe to send again, here or to another replica.",
)
TOO_MANY_CONNECTIONS = Code(
    "too_many_connections",
    "error",
    "UNAVAILABLE",
    "A port has as many connections as it may.",
    "The limit is `--max-connections`, or less if the process is running out of file descriptors. "
    "The request never ran. Connections that were open before are served as usual.",
)
REQUEST_HALF_SENT = Code(
    "request_half_sent",
    "error",
    "INVALID_ARG",
    "The client stopped in the middle of its request.",
    "After `--half-sent-secs` the request is dropped, and its bytes are freed. A Content-Length "
    "that is larger than the body has the same effect.",
)
CALL_FANOUT = Code(
    "call_fanout",
    "error",
    "INTERNAL",
    "A model has more calls to other models open for one request than `--max-call-fanout`.",
    "Such calls are exempt from the byte budgets, so this limit is what ends a runaway loop or a "
    "recursion that branches. Only the call past the limit fails.",
)
SERVER_STOPPING = Code(
    "server_stopping",
    "error",
    "UNAVAILABLE",
    "The server shut down while the request was open.",
    "After SIGTERM or SIGINT, open requests get `--exit-timeout-secs` to finish. A second signal "
    "ends them at once.",
)
QUEUE_FULL = Code(
    "queue_full",
    "error",
    "UNAVAILABLE",
    "The model's queue is at its `max_queue_size`.",
    "The request was refused at once and never ran, so it is safe to send again.",
)
QUEUE_TIMEOUT = Code(
    "queue_timeout",
    "error",
    "UNAVAILABLE",
    "The request waited in the queue for longer than its time-out.",
    "The time-out is the request's own `timeout` or the queue policy's "
    "`default_timeout_microseconds`. Both count microseconds, and cover only the wait.",
)
SEQUENCE_NOT_STARTED = Code(
    "sequence_not_started",
    "error",
    "INVALID_ARG",
    "The request belongs to no open sequence.",
    "A model with `sequence_batching` needs a `sequence_id` on each request, and `sequence_start` "
    "on the first.",
)
SEQUENCE_EXPIRED = Code(
    "sequence_expired",
    "error",
    "INVALID_ARG",
    "The sequence was started, but the server has dropped it.",
    "It was idle for longer than `max_sequence_idle_microseconds` (one second by default), or "
    "the worker that held its state was lost.",
)
SHARED_MEMORY_INVALID = Code(
    "shared_memory_invalid",
    "error",
    "INVALID_ARG",
    "A shared-memory region is unknown, too small or cannot be registered.",
    "The finding gives the region, and the offset and size that were asked for.",
)
FEATURE_UNAVAILABLE = Code(
    "feature_unavailable",
    "error",
    "UNSUPPORTED",
    "The request needs a feature that is switched off, or that clearspan lacks.",
    "The hint names the flag that switches it on, if there is one.",
)
UNKNOWN_TRACE = Code(
    "unknown_trace",
    "info",
    "NOT_FOUND",
    "No recorded request has this ID.",
    "An ID is a root span id, a trace id, a prefix of either, or the client's request id. The "
    "store drops healthy requests first when it is full.",
)
API_KEY_REQUIRED = Code(
    "api_key_required",
    "warning",
    "UNAUTHENTICATED",
    "The request has no API key, or a wrong one.",
    "With `--api-key` or `--api-key-file`, clients send `Authorization: Bearer KEY` as an HTTP "
    "header or as gRPC metadata. Only the server's health probes go without.",
)
API_RESTRICTED = Code(
    "api_restricted",
    "warning",
    "FORBIDDEN",
    "The request lacks the header that its group of endpoints needs.",
    "`--http-restricted-api` and `--grpc-restricted-protocol` name the header and its value.",
)
OPEN_TO_NETWORK = Code(
    "open_to_network",
    "warning",
    "FORBIDDEN",
    "Other machines can control models or register shared memory with no credential.",
    "Whoever can load a model can run code as the server's user, and whoever can register shared "
    "memory can read and write that user's files in /dev/shm. An API key, mutual TLS, a "
    "restricted API or a loopback address closes either.",
)
TOKEN_REQUIRED = Code(
    "token_required",
    "info",
    "UNAUTHENTICATED",
    "The debug API needs its bearer token.",
    "Only a direct caller on loopback may go without, and it gets no logs or tracebacks.",
)
