"""Opens the HTTP, gRPC and metrics ports, and drains them.

This process serves them all, unless --frontends hands the first two to front-end processes.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..frontends.debug.fleet import Fleet
from ..frontends.http.asgi import Application
from ..frontends.http.listener import HttpListener
from ..frontends.kserve_grpc.listener import GrpcServer
from ..frontends.kserve_grpc.methods import method_answerer
from ..transport.listener import Listener
from .assemble import StartError
from .draining import drain_listeners
from .frontend_processes.pool import FrontendStartError
from .frontend_processes.queries import run_application
from .frontend_processes.setup import FrontendSetup
from .gateway import Gateway


class ServerPorts:
    """The ports of one gateway."""

    def __init__(self, gateway: Gateway, fleet: Fleet | None) -> None:
        self._gateway, self._fleet = gateway, fleet
        self._settings, self._context = gateway.settings, gateway.frontends
        self._pool = gateway.frontend_pool
        self._listeners: list[Listener] = []

    async def open(self) -> dict[str, int]:
        """Start serving, and return the ports' numbers. Raises StartError."""
        settings, context, pool = self._settings, self._context, self._pool
        if pool is not None:
            pool.start()
        # FastAPI takes long to import, so the workers get started first and load beside it.
        await asyncio.sleep(0.03)
        if settings.allow_http:
            await self._open_http()
        if settings.allow_grpc:
            await self._open_grpc()
        if settings.allow_metrics:
            await self._open_metrics()
        ports, keys = context.state.ports, context.access.names_by_key
        if pool is not None:
            setup = FrontendSetup(settings, ports, keys, self._gateway.debug_token)
            try:
                await pool.configure(setup)
            except FrontendStartError as error:
                raise StartError(str(error)) from None
        return ports

    def open_requests(self) -> int:
        return len(self._context.exchanges) + (self._pool.open_requests() if self._pool else 0)

    async def drain(self, is_hurried: Callable[[], bool]) -> None:
        draining = [drain_listeners(self._context, self._listeners, is_hurried)]
        if self._pool is not None:
            draining.append(self._pool.drain(is_hurried))
        await asyncio.gather(*draining)

    async def _open_http(self) -> None:
        settings, context = self._settings, self._context
        application = self._up_to_date("/debug/", self._main_application())
        if self._pool is not None:
            listen = partial(self._pool.listen, "http", partial(run_application, application))
        else:
            listener = HttpListener(
                context, application, inference=True, tls=context.access.http_tls
            )
            listen = partial(self._listen_here, listener)
        reuse = settings.reuse_http_port
        await self._bind("http", listen, settings.http_address, settings.http_port, reuse)

    async def _open_grpc(self) -> None:
        settings, context = self._settings, self._context
        answer_method = method_answerer(self._gateway.management, context.core.report)
        if self._pool is not None:
            listen = partial(self._pool.listen, "grpc", answer_method)
        else:
            listen = partial(self._listen_here, GrpcServer(context, answer_method))
        reuse = settings.reuse_grpc_port
        await self._bind("grpc", listen, settings.grpc_address, settings.grpc_port, reuse)

    async def _open_metrics(self) -> None:
        from ..frontends.http.application import metrics_application
        from ..frontends.http.probes import probe_routes

        settings, context = self._settings, self._context
        routes = metrics_application(self._gateway.scraper, context)
        routes.include_router(probe_routes(self._gateway.management))
        application = self._up_to_date("/", routes)
        listen = partial(self._listen_here, HttpListener(context, application, inference=False))
        address = settings.metrics_address or settings.http_address
        await self._bind("metrics", listen, address, settings.metrics_port, False)

    async def _listen_here(
        self, listener: Listener, address: str, port: int, *, reuse_port: bool
    ) -> int:
        self._listeners.append(listener)
        return await listener.listen(address, port, reuse_port=reuse_port)

    async def _bind(
        self, name: str, listen: Callable[..., Awaitable[int]], address: str, port: int, reuse: bool
    ) -> None:
        try:
            self._context.state.ports[name] = await listen(address, port, reuse_port=reuse)
        except OSError as error:
            raise StartError(
                f"cannot serve {name} on {address}:{port}: {error.strerror or error}; "
                f"choose another with --{name}-port"
            ) from None

    def _main_application(self) -> Application:
        from ..frontends.debug.access import DebugAccess
        from ..frontends.debug.captures import capture_routes
        from ..frontends.debug.history import history_routes
        from ..frontends.debug.routes import debug_routes
        from ..frontends.http.application import main_application

        gateway, context = self._gateway, self._context
        access = DebugAccess(gateway.debug_token, context.access.has_keys)
        sources = gateway.repository.registry, gateway.recorder, gateway.trace_store
        debug = (
            debug_routes(access, *sources, self._fleet),
            history_routes(access, *sources, context.offloader),
            capture_routes(access, gateway.capture_recorder, self._settings.capture, gateway.state),
        )
        return main_application(context, gateway.management, debug)

    def _up_to_date(self, prefix: str, application: Application) -> Application:
        """Make the routes below `prefix` see every request whose client has its answer."""
        if (pool := self._pool) is None:
            return application

        async def after_catching_up(scope: Any, receive: Any, send: Any) -> None:
            if scope["path"].startswith(prefix):
                await pool.catch_up()
            await application(scope, receive, send)

        return after_catching_up
