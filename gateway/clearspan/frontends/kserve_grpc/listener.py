"""The gRPC port: which call a new HTTP/2 stream is, and whether it is let in."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from clearspan_engines.findings.catalogue.requests import UNKNOWN_ROUTE
from clearspan_engines.findings.finding import Fault

from ...transport.grpc.writer import NOT_GRPC_HEADERS
from ...transport.http2.connection import Connection
from ...transport.http2.headers import Head
from ...transport.http2.multiplexer import Multiplexer
from ...transport.http2.streams import Stream
from ...transport.listener import Listener
from ...transport.refusals import malformed, too_large
from ..gateway import Gateway
from . import stream, unary
from .management import APIS, PROBES
from .methods import METHODS, MethodCall
from .rpc import Metadata, Rpc

_GRPC_TYPE = re.compile(rb"application/grpc($|[+;])")


class _Route(NamedTuple):
    rpc: Callable[[Gateway, Multiplexer, Stream, Metadata], Rpc]
    api: str
    is_probe: bool = False


class GrpcServer(Listener):
    takes_both_families = True  # as gRPC's own servers do

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway.settings.connection_limits, gateway.access.grpc_tls)
        self._gateway = gateway
        self._streams: set[stream.ModelStreamInfer] = set()
        routes = {
            unary.ROUTE: _Route(unary.ModelInfer, "inference"),
            stream.ROUTE: _Route(partial(stream.ModelStreamInfer, self._streams), "inference"),
        }
        for path, method in METHODS.items():
            is_probe = method.name in PROBES
            routes[path] = _Route(partial(MethodCall, method), APIS[method.name], is_probe)
        self._routes = {f"/{path}".encode(): route for path, route in routes.items()}

    def drain(self) -> None:
        super().drain()
        for open_stream in list(self._streams):
            open_stream.end_if_idle()

    def _connect(self) -> asyncio.Protocol:
        return Connection(self.tracker, self._gateway.settings, self._serve)

    def _serve(self, connection: Connection, http_stream: Stream, head: Head) -> Rpc:
        route = self._routes.get(head.fields.get(b":path", b""))
        make = route.rpc if route else Rpc
        rpc = make(self._gateway, connection.streams, http_stream, head.fields)
        if not _GRPC_TYPE.match(head.fields.get(b"content-type", b"")):
            rpc.outbox.headers = NOT_GRPC_HEADERS
            rpc.refuse(malformed("this port speaks gRPC", "HTTP has a port of its own").finding)
        elif refusal := self._refusal(connection, head, route):
            rpc.refuse(refusal.finding)
        else:
            rpc.begin()
        return rpc

    def _refusal(self, connection: Connection, head: Head, route: _Route | None) -> Fault | None:
        metadata, limit = head.fields, self._gateway.settings.max_header_bytes
        if head.size > limit:
            problem = "the call's metadata is larger than {} bytes"
            return too_large(problem, "--max-header-bytes", limit)
        if route is None:
            path = metadata.get(b":path", b"")[:200].decode(errors="replace")
            finding = UNKNOWN_ROUTE(f"there is no method `{path}`", "see Triton's .proto")
            finding.status = "UNSUPPORTED"
            return Fault(finding)
        if not route.is_probe and (crowded := self.tracker.turned_away.get(connection)):
            return crowded
        return self._gateway.access.check_grpc(route.api, metadata, needs_key=not route.is_probe)
