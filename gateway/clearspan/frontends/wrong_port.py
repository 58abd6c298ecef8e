"""Tells a client that came to the wrong port, or with the wrong TLS setting, what to change."""

from collections.abc import Callable
from typing import Literal

import msgspec

from clearspan_engines.findings.catalogue.requests import WRONG_PROTOCOL
from clearspan_engines.findings.finding import Finding

from ..transport.http2.session import HeaderFields
from ..transport.protocol_gate import Rejection
from ..transport.sniffing import Greeting
from .errors import ErrorFormat
from .exchange import FrontendContext

PortName = Literal["http", "grpc", "metrics"]
# The gRPC front end imports this module, so its wording of an error is passed in.
MakeTrailers = Callable[[Finding, None, ErrorFormat], HeaderFields]

_NAMES = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
_SERVICES = {"http": "HTTP", "grpc": "gRPC", "metrics": "/metrics"}
_ROLES = {"http": "speaks HTTP/1.1", "grpc": "speaks gRPC", "metrics": "serves only /metrics"}
_CLIENTS = {
    "http1": "an HTTP client",
    "http2": "an HTTP/2 client",
    "grpc": "a gRPC client",
    "unknown": "a client",
}
_API_ROOTS = (b"v1", b"v2", b"debug", b"openapi.json")


class WrongPortReporter:
    """Records and words the mistakes that clients make at the port called `name`."""

    def __init__(self, context: FrontendContext, name: PortName) -> None:
        self._context = context
        self.name = name
        self._has_tls = {
            "http": context.access.http_tls is not None,
            "grpc": context.access.grpc_tls is not None,
            "metrics": False,
        }

    def reject(self, make_trailers: MakeTrailers, greeting: Greeting, peer: str) -> Rejection:
        """Record a connection that the transport turns away, and word its error."""
        finding, errors = self.explain(greeting), self._context.errors
        self._context.core.report(finding.with_context(peer=peer))
        # gRPC clients expect this status from an address at which nothing serves them.
        trailers = make_trailers(finding.with_status("UNAVAILABLE"), None, errors)
        return Rejection(msgspec.json.encode(errors.document(finding, None)), trailers)

    def check_unknown_route(self, target: bytes, peer: str) -> Finding | None:
        """Record and return a finding if another port serves a URL that this one lacks."""
        if _port_serving(target) in (None, self.name):
            return None
        finding = self.explain(Greeting("http1", self._has_tls[self.name], target))
        self._context.core.report(finding.with_context(peer=peer))
        return finding

    def explain(self, greeting: Greeting) -> Finding:
        """Make the finding. Its message names the right port, since clients show only that."""
        ports, wanted = self._context.state.ports, self._wanted_port(greeting)
        number = ports.get(self.name)
        lead = f"{_CLIENTS[greeting.protocol]} connected to the {_NAMES[self.name]} port, {number},"
        role = f"which {_ROLES[self.name]}"
        if (self.name, wanted, greeting.protocol) == ("http", "metrics", "http1"):
            role = "and asked for the metrics"
        if wanted == self.name and greeting.uses_tls != self._has_tls[wanted]:
            message, hint = self._explain_tls(lead)
        elif wanted == self.name:
            message = f"{lead} {role}"
            hint = "use HTTP/1.1, in the client or in the proxy in front of this port"
        elif wanted in ports:
            message = f"{lead} {role}; {_SERVICES[wanted]} is on port {ports[wanted]}"
            hint = f"connect to the port that --{wanted}-port sets, or to the one mapped to it"
            if greeting.uses_tls != self._has_tls[wanted]:
                hint += ", with TLS" if self._has_tls[wanted] else ", without TLS"
        elif getattr(self._context.settings, f"allow_{wanted}"):
            message = f"{lead} {role}; the port for {_SERVICES[wanted]} is still opening"
            hint = f"connect to the port that --{wanted}-port sets"
        else:
            message = f"{lead} {role}; {_SERVICES[wanted]} is switched off"
            hint = f"start the server with --allow-{wanted}=true, and connect to --{wanted}-port"
        return WRONG_PROTOCOL(message, hint, port=number, expected_port=ports.get(wanted))

    def _wanted_port(self, greeting: Greeting) -> PortName:
        if greeting.protocol == "grpc":
            return "grpc"
        if greeting.protocol == "unknown":
            return self.name
        return _port_serving(greeting.target) or ("http" if self.name == "grpc" else self.name)

    def _explain_tls(self, lead: str) -> tuple[str, str]:
        if self._has_tls[self.name]:
            how = "with https://" if self.name == "http" else "over a secure channel"
            hint = f"connect {how} (`ssl=True` in tritonclient), since --{self.name}-use-ssl is on"
            return f"{lead} without TLS, but that port requires TLS", hint
        remedy = (
            "put a proxy with TLS in front"
            if self.name == "metrics"
            else f"start the server with --{self.name}-use-ssl"
        )
        return f"{lead} with TLS, but that port is plain text", f"connect without TLS, or {remedy}"


def _port_serving(target: bytes) -> PortName | None:
    root = target[:16].partition(b"?")[0].removeprefix(b"/").partition(b"/")[0]
    return "metrics" if root == b"metrics" else "http" if root in _API_ROOTS else None
