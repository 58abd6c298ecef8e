"""The console's port, and the web server behind it."""

import socket
from contextlib import suppress
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI

_STOP_SECS = 2
_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(address: str, port: int) -> socket.socket:
    """Open the port, so that a link works as soon as it is printed. Raises OSError."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def console_link(listener: socket.socket, token: str = "") -> str:
    """Return the overview's URL for a browser on this machine. With `token`, it signs in."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_FOR_ANY.get(host, host)
    query = f"?{urlencode({'token': token})}" if token else ""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/{query}"


def serve_until_stopped(application: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        application,
        access_log=False,  # A URL may hold the token.
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=_STOP_SECS,
        lifespan="off",
        ws="none",
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
