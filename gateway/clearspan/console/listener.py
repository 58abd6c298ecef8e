"""The web server behind the console's port."""

import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

_STOP_SECS = 2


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
