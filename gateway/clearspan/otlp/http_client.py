"""OTLP over HTTP, through the SDK's exporter."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import requests
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from .client import ExportError, otlp_variable, provided_credentials


class HttpCollectorClient(logging.Handler):
    """Runs the SDK's exporter, which returns only success or failure, and finds out the rest.

    The reason for a failure is taken from the exporter's log, and a partial success from a hook
    on its session.
    """

    def __init__(self, timeout_secs: float) -> None:
        super().__init__(logging.WARNING)
        self._first_warning = ""
        self._response_body = b""
        if certificate := otlp_variable("CERTIFICATE"):
            # `requests` prefers this variable, which many images set, to the exporter's setting.
            os.environ["REQUESTS_CA_BUNDLE"] = certificate
        session = provided_credentials("HTTP") or requests.Session()
        session.hooks["response"].append(self._keep_response)
        self._exporter = OTLPSpanExporter(timeout=timeout_secs, session=session)
        # This comes last, because a warning about a malformed header would quote its secret.
        logging.getLogger().addHandler(self)

    def export(self, spans: Sequence[ReadableSpan]) -> ExportTracePartialSuccess:
        self._first_warning, self._response_body = "", b""
        if self._exporter.export(spans) is not SpanExportResult.SUCCESS:
            raise ExportError(self._first_warning or "the collector refused them")
        with suppress(DecodeError):  # Some backends accept the spans with a body of their own.
            return ExportTraceServiceResponse.FromString(self._response_body).partial_success
        return ExportTracePartialSuccess()

    def emit(self, record: logging.LogRecord) -> None:
        self._first_warning = self._first_warning or record.getMessage()

    def _keep_response(self, response: requests.Response, **_: Any) -> None:
        self._response_body = response.content
