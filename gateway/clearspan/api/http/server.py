"""An HTTP listener: inference goes to its exchanges, and all else to an ASGI application."""

import asyncio
import re
import ssl
from functools import lru_cache
from time import monotonic
from urllib.parse import unquote

from ..gateway import Gateway
from ..openai.exchanges import ROUTES as OPENAI_ROUTES
from .asgi import Application, AsgiHandler
from .connection import Connection, Handler, Headers
from .exchanges import Generate, GenerateStream, Infer, Route
from .roster import Roster
from .tls import TlsLayer

_INFERENCE = re.compile(
    rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/(infer|generate|generate_stream)/?(?:\?.*)?"
)
_EXCHANGES = {b"infer": Infer, b"generate": Generate, b"generate_stream": GenerateStream}
_MAX_CACHED_TARGET_BYTES = 512
_BACKLOG = 4096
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


class HttpServer:
    def __init__(
        self,
        gateway: Gateway,
        application: Application,
        *,
        inference: bool,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Without `inference`, as for metrics, it asks for no key."""
        self._gateway = gateway
        self._application = application
        self._serves_inference = inference
        self._is_guarded = inference and gateway.access.is_guarded
        self._tls = tls
        self._roster = Roster(gateway.settings)
        self.opened, self.closed = self._roster.add, self._roster.remove

    async def listen(self, address: str, port: int, *, reuse_port: bool = False) -> int:
        """Returns the port, which the system chooses if it is 0. Raises OSError."""
        self._server = await asyncio.get_running_loop().create_server(
            self._protocol, address.strip("[]"), port, backlog=_BACKLOG, reuse_port=reuse_port
        )
        self._sweeper = asyncio.create_task(self._roster.sweep())
        return int(self._server.sockets[0].getsockname()[1])

    def drain(self) -> None:
        """Take no new connection, and close each open one once it has its answer."""
        self._server.close()
        for connection in self._roster.everyone():
            connection.close_when_idle()

    async def close(self, grace_secs: float) -> None:
        """The last answers get this long to leave."""
        deadline = monotonic() + grace_secs
        while self._roster.everyone() and monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._sweeper.cancel()
        for connection in self._roster.everyone():
            connection.abort()

    def handler(
        self, connection: Connection, method: bytes, target: bytes, headers: Headers
    ) -> Handler:
        gateway, route = self._gateway, None
        if method == b"POST" and self._serves_inference:
            route = (_cached_route if len(target) < _MAX_CACHED_TARGET_BYTES else _route)(target)
        handler: Handler
        if route is not None:
            handler = route.exchange(gateway, connection, route, headers)
        else:
            handler = AsgiHandler(gateway, self._application, connection, (method, target), headers)
            # A crowded server is alive, and an operator must be able to look at it.
            if method in (b"GET", b"HEAD") and _needs_no_key(target):
                return handler
        refusal = self._roster.turned_away.get(connection)
        if refusal is None and self._is_guarded:
            refusal = gateway.access.check_key(headers.get(b"authorization", b""))
            if refusal is None and route is not None:
                refusal = gateway.access.check_http("inference", headers)
        if refusal is not None:
            handler.refuse(refusal)
        return handler

    def _protocol(self) -> asyncio.Protocol:
        connection = Connection(self, self._gateway.settings)
        return connection if self._tls is None else TlsLayer(self._tls, connection)


def _needs_no_key(target: bytes) -> bool:
    """The debug API has a token of its own."""
    return target.partition(b"?")[0] in _PROBES or target.startswith(b"/debug/")
