"""OTLP over gRPC, through the SDK's encoder and the protocol's generated stub.

The SDK's gRPC exporter throws the collector's response away, and has no public way to see it, so
spans that a partial success rejects would be lost in silence. This client reads the same variables
as that exporter, and retries as it does.
"""

import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.util.re import parse_env_headers

from .client import ExportError, otlp_variable, provided_credentials

_MAX_TRIES = 6
_RETRYABLE_CODES = (
    "CANCELLED,DEADLINE_EXCEEDED,RESOURCE_EXHAUSTED,ABORTED,OUT_OF_RANGE,UNAVAILABLE,DATA_LOSS"
)
_COMPRESSIONS = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
# By default, gRPC waits up to two minutes before it looks for a collector that has come back, and
# half a minute before it looks for one that has moved.
_CHANNEL_OPTIONS = [
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]


class GrpcCollectorClient:
    """Calls the collector's `Export`, and retries with backoff until the timeout has passed."""

    def __init__(self, timeout_secs: float) -> None:
        self._timeout_secs = timeout_secs
        self._headers = tuple(parse_env_headers(otlp_variable("HEADERS"), liberal=True).items())
        codes = os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES")
        self._retryable = {code.strip().upper() for code in (codes or _RETRYABLE_CODES).split(",")}
        self._stub = TraceServiceStub(_open_channel())  # type: ignore[no-untyped-call]

    def export(self, spans: Sequence[ReadableSpan]) -> ExportTracePartialSuccess:
        request, deadline = encode_spans(spans), time.monotonic() + self._timeout_secs
        tries = 0
        while True:
            try:
                response = self._stub.Export(request, deadline - time.monotonic(), self._headers)
                return cast(ExportTracePartialSuccess, response.partial_success)
            except grpc.RpcError as error:
                code, wait_secs, tries = error.code().name, _backoff_secs(error, tries), tries + 1
                is_too_late = tries == _MAX_TRIES or time.monotonic() + wait_secs > deadline
                if is_too_late or code not in self._retryable:
                    message = f"the gRPC call failed with {code}: {error.details()}"
                    raise ExportError(message) from error
                time.sleep(wait_secs)


def _open_channel() -> grpc.Channel:
    endpoint = otlp_variable("ENDPOINT") or "http://localhost:4317"
    url = urlsplit(endpoint)
    # gRPC would take a user and password for part of the host's name, and quote them in errors.
    target = url.netloc.rpartition("@")[2] or endpoint
    compression = _COMPRESSIONS.get(otlp_variable("COMPRESSION").lower())
    insecure = otlp_variable("INSECURE").lower()
    if url.scheme != "https" and (insecure == "true" if insecure else url.scheme == "http"):
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS, compression)
    files = map(otlp_variable, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
    credentials = provided_credentials("GRPC") or grpc.ssl_channel_credentials(
        *(Path(file).read_bytes() if file else None for file in files)
    )
    return grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS, compression)


def _backoff_secs(error: grpc.RpcError, tries: int) -> float:
    """Return the delay that the collector asked for, or else one that doubles with each try."""
    trailers = dict(cast(Any, error.trailing_metadata()) or ())
    if (retry_info := trailers.get("google.rpc.retryinfo-bin")) is not None:
        return float(RetryInfo.FromString(retry_info).retry_delay.ToNanoseconds() / 1e9)
    return float(2**tries * random.uniform(0.8, 1.2))
