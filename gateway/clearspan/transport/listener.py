"""A listening socket and its connections, from the first to the shutdown."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from time import monotonic

from ..tasks import rerun_on_error, start_task
from .connections import ConnectionTracker
from .limits import ConnectionLimits
from .protocol_gate import GatedPort, OnWrongProtocol, ProtocolGate
from .sniffing import WireProtocol
from .tls import TlsLayer

_BACKLOG = 4096


async def open_server(
    protocol: Callable[[], asyncio.Protocol],
    address: str,
    port: int,
    *,
    reuse_port: bool,
    both_families: bool,
) -> asyncio.Server:
    """Start accepting. With `both_families`, 0.0.0.0 and :: each mean IPv4 and IPv6."""
    loop, host = asyncio.get_running_loop(), address.strip("[]")
    if both_families and host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        both = socket.create_server(
            ("::", port), family=socket.AF_INET6, reuse_port=reuse_port, dualstack_ipv6=True
        )
        return await loop.create_server(protocol, sock=both, backlog=_BACKLOG)
    return await loop.create_server(protocol, host, port, backlog=_BACKLOG, reuse_port=reuse_port)


class Listener:
    """Accepts connections on one port, with or without TLS.

    A subclass creates each connection in `_connect`, and the connection adds itself to `tracker`.
    With `on_wrong_protocol`, a client that does not speak the port's protocol is told so.
    """

    takes_both_families = False
    speaks: WireProtocol = "http1"

    def __init__(
        self,
        limits: ConnectionLimits,
        tls: ssl.SSLContext | None,
        on_wrong_protocol: OnWrongProtocol | None = None,
    ) -> None:
        self.tracker = ConnectionTracker(limits)
        self._tls = tls
        self._server: asyncio.Server | None = None
        self._sweeper = start_task(rerun_on_error(self.tracker.sweep))
        self._gated: GatedPort | None = None
        if on_wrong_protocol is not None:
            self._gated = GatedPort(self.speaks, limits, self.tracker, on_wrong_protocol)

    def _connect(self) -> asyncio.Protocol:
        raise NotImplementedError

    async def listen(self, address: str, port: int, *, reuse_port: bool = False) -> int:
        """Start accepting, and return the port, which the system chooses if it is 0.

        Raises OSError if the address cannot be bound.
        """
        self._server = await open_server(
            self._protocol,
            address,
            port,
            reuse_port=reuse_port,
            both_families=self.takes_both_families,
        )
        return int(self._server.sockets[0].getsockname()[1])

    async def adopt(self, descriptor: int) -> None:
        """Serve a connection that another process has accepted."""
        sock = socket.socket(fileno=descriptor)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, sock)
        except OSError:  # The client has gone already.
            sock.close()

    def drain(self) -> None:
        """Take no new connection, and close each open one once it has its answers."""
        if self._server is not None:
            self._server.close()
        self.tracker.is_draining = True
        for connection in self.tracker.everyone():
            connection.close_when_idle()

    async def close(self, grace_secs: float) -> None:
        """Wait up to `grace_secs` for the last answers to leave, then abort what is left."""
        deadline = monotonic() + grace_secs
        while self.tracker.everyone() and monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._sweeper.cancel()
        for connection in self.tracker.everyone():
            connection.abort()

    def _protocol(self) -> asyncio.Protocol:
        connection, port = self._connect(), self._gated
        if port is None:
            return connection if self._tls is None else TlsLayer(self._tls, connection)
        if self._tls is None:
            return ProtocolGate(port, connection)
        decrypted = ProtocolGate(port, connection, is_inside_tls=True)
        return ProtocolGate(port, TlsLayer(self._tls, decrypted), expects_tls=True)
