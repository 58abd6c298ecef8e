"""An HTTP port: inference goes to its exchanges, and all else to an ASGI application."""

import asyncio
import re
import ssl
from functools import lru_cache, partial
from urllib.parse import unquote

from clearspan_engines.findings.finding import Fault

from ...transport.http1.connection import Connection, Handler, Shared
from ...transport.http1.heads import Head, KnownHeads
from ...transport.http1.write_batcher import Outbox
from ...transport.listener import Listener
from ..gateway import Gateway
from ..kserve_http.exchanges import Generate, GenerateStream, Infer, Route, read_headers
from ..openai.exchanges import ROUTES as OPENAI_ROUTES
from .asgi import Application, AsgiHandler

_INFERENCE = re.compile(
    rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/(infer|generate|generate_stream)/?(?:\?.*)?"
)
_EXCHANGES = {b"infer": Infer, b"generate": Generate, b"generate_stream": GenerateStream}
_MAX_CACHED_TARGET_BYTES = 512
_PROBES = (b"/v2/health/live", b"/v2/health/ready")


def _route(target: bytes) -> Route | None:
    match = _INFERENCE.fullmatch(target)
    if match is None:
        return OPENAI_ROUTES.get(target.partition(b"?")[0].removesuffix(b"/"))
    model, version, action = match.groups(b"")
    template = f"/v2/models/{{model}}{'/versions/{version}' if version else ''}/{action.decode()}"
    model_name, version_name = (unquote(part.decode(errors="replace")) for part in (model, version))
    return Route(_EXCHANGES[action], template, model_name[:256], version_name)


_cached_route = lru_cache(maxsize=4096)(_route)


class HttpServer(Listener):
    def __init__(
        self,
        gateway: Gateway,
        application: Application,
        *,
        inference: bool,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Without `inference`, as for metrics, it asks for no key."""
        super().__init__(gateway.settings.connection_limits, tls)
        self._gateway = gateway
        self._application = application
        self._serves_inference = inference
        self._is_guarded = inference and gateway.access.is_guarded
        outbox = Outbox(asyncio.get_running_loop().call_soon)
        self._shared = Shared(gateway.settings, self.tracker, self._handler, KnownHeads(), outbox)

    def _connect(self) -> asyncio.Protocol:
        return Connection(self._shared)

    def _handler(self, connection: Connection, head: Head) -> tuple[Handler, Fault | None]:
        gateway, target, route = self._gateway, head.target, None
        if head.method == b"POST" and self._serves_inference:
            route = (_cached_route if len(target) < _MAX_CACHED_TARGET_BYTES else _route)(target)
        refusal = self._refusal(connection, head, is_inference=route is not None)
        if route is None:
            return AsgiHandler(gateway, self._application, connection, head), refusal
        reopen = partial(route.exchange, gateway, read_headers(route, head.headers))
        head.reopen = None if refusal else reopen
        return reopen(connection), refusal

    def _refusal(self, connection: Connection, head: Head, *, is_inference: bool) -> Fault | None:
        # A crowded server is alive, and an operator must be able to look at it.
        if head.method in (b"GET", b"HEAD") and _needs_no_key(head.target):
            return None
        refusal, access = self.tracker.turned_away.get(connection), self._gateway.access
        if refusal is None and self._is_guarded:
            refusal = access.check_key(head.headers.get(b"authorization", b""))
            if refusal is None and is_inference:
                refusal = access.check_http("inference", head.headers)
        return refusal


def _needs_no_key(target: bytes) -> bool:
    """The debug API has a token of its own."""
    return target.partition(b"?")[0] in _PROBES or target.startswith(b"/debug/")
