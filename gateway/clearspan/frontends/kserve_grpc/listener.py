"""The gRPC port: which call a new HTTP/2 stream is, and whether it is let in."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from clearspan_engines.findings.catalogue.requests import UNKNOWN_ROUTE
from clearspan_engines.findings.finding import Fault, Finding

from ...settings import Settings
from ...transport.grpc.writer import NOT_GRPC_HEADERS, NOT_POST_HEADERS, is_grpc_content
from ...transport.http2.connection import Http2Connection
from ...transport.http2.keepalive import KeepalivePolicy
from ...transport.http2.streams import Http2Stream
from ...transport.listener import Listener
from ...transport.refusals import malformed, too_large
from ...transport.sniffing import Greeting
from ..exchange import FrontendContext
from ..wrong_port import WrongPortReporter
from . import reflection, status, stream, unary
from .management import APIS, PROBES
from .methods import METHODS, AnswerMethod, MethodCall
from .rpc import Metadata, Rpc

_DEFAULT_PING_STRIKES = 2


class _GrpcRoute(NamedTuple):
    """The class that serves a method, and the method's group for --grpc-restricted-protocol."""

    rpc: Callable[[FrontendContext, Http2Stream, Metadata], Rpc]
    api: str
    is_probe: bool = False


class GrpcServer(Listener):
    """Listens on the gRPC port, and creates the `Rpc` for each new stream."""

    takes_both_families = True  # gRPC's own servers do the same.
    speaks = "http2"

    def __init__(self, context: FrontendContext, answer_method: AnswerMethod) -> None:
        self._wrong_port = WrongPortReporter(context, "grpc")
        reject = partial(self._wrong_port.reject, status.failure)
        super().__init__(context.settings.connection_limits, context.access.grpc_tls, reject)
        self._context = context
        self._keepalive = keepalive_policy(context.settings)
        self._streams: set[stream.ModelStreamInfer] = set()
        self._reflections: set[reflection.ServerReflectionInfo] = set()
        routes = {
            unary.ROUTE: _GrpcRoute(unary.ModelInfer, "inference"),
            stream.ROUTE: _GrpcRoute(partial(stream.ModelStreamInfer, self._streams), "inference"),
        }
        reflect = partial(reflection.ServerReflectionInfo, self._reflections)
        routes |= dict.fromkeys(reflection.ROUTES, _GrpcRoute(reflect, "metadata"))
        for path, method in METHODS.items():
            call = partial(MethodCall, method, answer_method)
            routes[path] = _GrpcRoute(call, APIS[method.name], method.name in PROBES)
        self._routes = {f"/{path}".encode(): route for path, route in routes.items()}

    def drain(self) -> None:
        super().drain()
        for open_stream in list(self._streams):
            open_stream.end_if_idle()
        for call in list(self._reflections):
            call.drain()

    def _connect(self) -> asyncio.Protocol:
        limits = self._context.settings.connection_limits
        report = self._context.core.report
        return Http2Connection(self.tracker, limits, self._keepalive, self._serve, report)

    def _serve(
        self, connection: Http2Connection, http_stream: Http2Stream, metadata: Metadata
    ) -> Rpc:
        route = self._routes.get(metadata.get(b":path", b""))
        make = route.rpc if route else Rpc
        rpc = make(self._context, http_stream, metadata)
        if not is_grpc_content(metadata.get(b"content-type", b"")):
            rpc.outbox.headers = NOT_GRPC_HEADERS
            rpc.refuse(finding := self._explain_not_grpc(metadata))
            if route is None:  # A known method has recorded its own refusal.
                self._context.core.report(finding)
        elif metadata[b":method"] != b"POST":
            rpc.outbox.headers = NOT_POST_HEADERS
            rpc.refuse(malformed("a gRPC call's method must be POST", "use a gRPC client").finding)
        elif refusal := self._refusal(connection, metadata, http_stream.header_bytes, route):
            rpc.refuse(refusal.finding)
        else:
            rpc.begin()
        return rpc

    def _explain_not_grpc(self, metadata: Metadata) -> Finding:
        if metadata.get(b"content-type", b"").startswith(b"application/grpc-web"):
            hint = "put a proxy that translates it in front, such as Envoy with its grpc_web filter"
            return malformed("this port speaks gRPC, and not gRPC-Web", hint).finding
        uses_tls = self._context.access.grpc_tls is not None
        return self._wrong_port.explain(Greeting("http2", uses_tls, metadata.get(b":path", b"")))

    def _refusal(
        self,
        connection: Http2Connection,
        metadata: Metadata,
        header_bytes: int,
        route: _GrpcRoute | None,
    ) -> Fault | None:
        """Return the reason why a call may not begin, if there is one."""
        limit = self._context.settings.max_header_bytes
        if header_bytes > limit:
            problem = "the call's metadata is larger than {} bytes"
            return too_large(problem, "--max-header-bytes", limit)
        if route is None:
            path = metadata.get(b":path", b"")[:200].decode(errors="replace")
            finding = UNKNOWN_ROUTE(
                f"there is no method `{path}`",
                "call inference.GRPCInferenceService, as Triton's grpc_service.proto defines it; "
                "server reflection lists its methods",
            )
            return Fault(finding.with_status("UNSUPPORTED"))
        if not route.is_probe and (crowded := self.tracker.turned_away.get(connection)):
            return crowded
        return self._context.access.check_grpc(route.api, metadata, needs_key=not route.is_probe)


def keepalive_policy(settings: Settings) -> KeepalivePolicy:
    """Translate Triton's flags, which are in milliseconds. An absent one has gRPC's default."""
    interval_ms = settings.grpc_http2_min_recv_ping_interval_without_data
    strikes = settings.grpc_http2_max_ping_strikes
    # Unless one of those two flags is given, a client may ping as often as it likes.
    if strikes is None and interval_ms is not None:
        strikes = _DEFAULT_PING_STRIKES
    given: dict[str, Any] = {
        "ping_after_secs": _secs(settings.grpc_keepalive_time),
        "ping_timeout_secs": _secs(settings.grpc_keepalive_timeout),
        "permit_without_calls": settings.grpc_keepalive_permit_without_calls,
        "max_pings_without_data": settings.grpc_http2_max_pings_without_data,
        "min_client_ping_interval_secs": _secs(interval_ms),
        "max_ping_strikes": strikes,
        "max_age_secs": _secs(settings.grpc_max_connection_age or None),
        "max_age_grace_secs": _secs(settings.grpc_max_connection_age_grace or None),
    }
    return KeepalivePolicy(**{name: value for name, value in given.items() if value is not None})


def _secs(milliseconds: int | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
