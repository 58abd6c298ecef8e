"""What the HTTP and gRPC clients of a collector have in common."""

import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, Protocol

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess
from opentelemetry.sdk.trace import ReadableSpan


class ExportError(Exception):
    """The collector could not be reached, or refused a whole request."""


class CollectorClient(Protocol):
    """Sends spans to the collector that the `OTEL_EXPORTER_OTLP_*` variables name."""

    def export(self, spans: Sequence[ReadableSpan]) -> ExportTracePartialSuccess:
        """Send one request. The result is empty if all went well. Raises ExportError."""


def otlp_variable(name: str) -> str:
    """Read `OTEL_EXPORTER_OTLP_TRACES_<name>`, or else `OTEL_EXPORTER_OTLP_<name>`."""
    prefix = "OTEL_EXPORTER_OTLP_"
    return (os.environ.get(f"{prefix}TRACES_{name}") or os.environ.get(prefix + name, "")).strip()


def provided_credentials(transport: str) -> Any:
    """Load what the credential provider for "HTTP" or "GRPC" gives, if a variable names one."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{transport}_"
    names = (f"{prefix}TRACES_CREDENTIAL_PROVIDER", f"{prefix}CREDENTIAL_PROVIDER")
    if not (name := next(filter(None, map(os.environ.get, names)), "")):
        return None
    for provider in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        return provider.load()()
    raise ExportError(f"the credential provider `{name}` is not installed")
