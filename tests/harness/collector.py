"""An OTLP receiver on loopback that a test can read, stall and break."""

import gzip
import itertools
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from .launch import HOST
from .util import TIMEOUT, wait_until


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def _attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


class Collector:
    """`answer(number, span_count)` gives each export's HTTP status and partial success.

    Over gRPC, 503 stands for UNAVAILABLE, and any other failure for INTERNAL. With `tls`, the
    files of a key and its certificate, it serves only clients that present that certificate too.
    """

    def __init__(self, answer=None, tls=None):
        self._answer = answer or (lambda number, span_count: (self.status, None))
        self._numbers = itertools.count(1)
        self.spans = []
        self.headers = {}  # of the last export
        self.status = 200
        self.answering = threading.Event()
        self.answering.set()
        self.called = threading.Event()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                collector.called.set()
                collector.answering.wait(TIMEOUT)
                status, reply = 404, b""
                if self.path == "/v1/traces":
                    request = messages.ExportTraceServiceRequest.FromString(body)
                    status, response = collector._respond(request, self.headers.items())
                    reply = response.SerializeToString()
                self.send_response(status)
                self.send_header("content-length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer((HOST, 0), Handler)
        self._http.handle_error = lambda *_: None  # a sender that was killed
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://{HOST}:{self._http.server_port}"
        self.grpc_url = f"http://{HOST}:{self._grpc.add_insecure_port(f'{HOST}:0')}"
        if tls:
            self._require_tls(*tls)

    @property
    def env(self):
        """The variables that have a server export here, over HTTP and with little delay."""
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.http_url, "OTEL_BSP_SCHEDULE_DELAY": "50"}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0)

    def Export(self, request, context):
        status, response = self._respond(request, context.invocation_metadata())
        if status != 200:
            code = grpc.StatusCode.UNAVAILABLE if status == 503 else grpc.StatusCode.INTERNAL
            context.abort(code, f"status {status}")
        return response

    def trace_ids(self):
        return {span.trace_id for span in self.spans}

    def trace(self, trace_id):
        """Waits for it."""
        return wait_until(
            lambda: [span for span in self.spans if span.trace_id == trace_id],
            f"the trace {trace_id} is exported",
        )

    def _require_tls(self, key, certificate):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
        context.load_cert_chain(certificate, key)
        context.verify_mode = ssl.CERT_REQUIRED
        self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.http_url = f"https://{HOST}:{self._http.server_port}"
        pair = key.read_bytes(), certificate.read_bytes()
        credentials = grpc.ssl_server_credentials([pair], pair[1], require_client_auth=True)
        self.grpc_url = f"https://{HOST}:{self._grpc.add_secure_port(f'{HOST}:0', credentials)}"

    def _respond(self, request, headers):
        scopes = [scope for group in request.resource_spans for scope in group.scope_spans]
        status, partial = self._answer(next(self._numbers), sum(len(s.spans) for s in scopes))
        if status == 200:
            self._take(request, headers)
        return status, messages.ExportTraceServiceResponse(partial_success=partial)

    def _take(self, request, headers):
        self.headers = {key.lower(): value for key, value in headers}
        self.spans += [
            SimpleNamespace(
                raw=span,
                name=span.name,
                trace_id=span.trace_id.hex(),
                span_id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=_attributes(span),
                events=[(event.name, _attributes(event)) for event in span.events],
                links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                resource=_attributes(group.resource),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
