"""An HTTP listener: inference goes to its exchanges, and all else to an ASGI application."""

import asyncio
import re
from functools import lru_cache
from time import monotonic
from urllib.parse import unquote

from ..gateway import Gateway
from .asgi import Application, AsgiHandler
from .connection import Connection, Handler, Headers
from .exchanges import Generate, GenerateStream, Infer, Route

_INFERENCE = re.compile(
    rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/(infer|generate|generate_stream)/?(?:\?.*)?"
)
_EXCHANGES = {b"infer": Infer, b"generate": Generate, b"generate_stream": GenerateStream}
_MAX_CACHED_TARGET_BYTES = 512
_BACKLOG = 4096


def _route(target: bytes) -> Route | None:
    match = _INFERENCE.fullmatch(target)
    if match is None:
        return None
    model, version, action = match.groups(b"")
    template = f"/v2/models/{{model}}{'/versions/{version}' if version else ''}/{action.decode()}"
    model_name, version_name = (unquote(part.decode(errors="replace")) for part in (model, version))
    return Route(_EXCHANGES[action], template, model_name[:256], version_name)


_cached_route = lru_cache(maxsize=4096)(_route)


class HttpServer:
    def __init__(self, gateway: Gateway, application: Application, *, inference: bool) -> None:
        self._gateway = gateway
        self._application = application
        self._serves_inference = inference
        self._connections: set[Connection] = set()

    async def listen(self, address: str, port: int, *, reuse_port: bool = False) -> int:
        """Returns the port, which the system chooses if it is 0. Raises OSError."""
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._handler, self._connections),
            address.strip("[]"),
            port,
            backlog=_BACKLOG,
            reuse_port=reuse_port,
        )
        self._sweeper = asyncio.create_task(self._sweep())
        return int(self._server.sockets[0].getsockname()[1])

    def drain(self) -> None:
        """Take no new connection, and close each open one once it has its answer."""
        self._server.close()
        for connection in list(self._connections):
            connection.close_when_idle()

    async def close(self, grace_secs: float) -> None:
        """The last answers get this long to leave."""
        deadline = monotonic() + grace_secs
        while self._connections and monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._sweeper.cancel()
        for connection in list(self._connections):
            connection.abort()

    def _handler(
        self, connection: Connection, method: bytes, target: bytes, headers: Headers
    ) -> Handler:
        if method == b"POST" and self._serves_inference:
            route = (_cached_route if len(target) < _MAX_CACHED_TARGET_BYTES else _route)(target)
            if route is not None:
                return route.exchange(self._gateway, connection, route, headers)
        return AsgiHandler(self._gateway, self._application, connection, (method, target), headers)

    async def _sweep(self) -> None:
        limit_secs = self._gateway.settings.half_sent_secs
        while True:
            await asyncio.sleep(min(1, limit_secs))
            silent_since = monotonic() - limit_secs
            for connection in list(self._connections):
                if connection.is_half_sent and connection.active_at < silent_since:
                    connection.abort()
