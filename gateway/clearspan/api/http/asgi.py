"""Hands a request to an ASGI application. These bodies are small, so both are buffered whole."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import msgspec

from clearspan_engines.contract.findings import Fault, Finding

from ...tasks import Tasks
from ..budget import Claim
from ..errors import error_document, http_status
from ..gateway import Gateway
from .body import BodyBuffer
from .connection import Connection, Headers, error_headers

Message = Any
Application = Callable[[Any, Any, Any], Awaitable[None]]
_tasks = Tasks()


class AsgiHandler:
    def __init__(
        self,
        gateway: Gateway,
        application: Application,
        connection: Connection,
        request_line: tuple[bytes, bytes],
        headers: Headers,
    ) -> None:
        self._gateway = gateway
        self._application = application
        self._connection: Connection | None = connection
        self._headers = headers
        self.claim = Claim(gateway.budget, "")
        self._body = BodyBuffer(gateway.settings, self.claim, headers)
        self.refuse = self._body.refuse
        self._is_running = False
        method, target = request_line
        path, _, query = target.partition(b"?")
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": "GET" if method == b"HEAD" else method.decode(),
            "path": unquote(path.decode(errors="replace")),
            "raw_path": path,
            "query_string": query,
            "headers": list(headers.items()),
            "client": (connection.peer, 0),
        }

    def feed(self, chunk: bytes) -> bool:
        # Some GETs need no key, and none reads a body.
        if self._scope["method"] == "GET":
            return self._body.refusal is not None
        return self._body.feed(chunk)

    def start(self) -> None:
        self._is_running = True
        _tasks.spawn(self._run())

    def pause(self, paused: bool) -> None:
        pass

    def disconnected(self) -> None:
        self._connection = None
        if not self._is_running:
            self.claim.release()

    async def _run(self) -> None:
        messages: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def send(message: Message) -> None:
            messages.append(message)

        try:
            if self._body.refusal is not None:
                self._gateway.recorder.report_alone(self._body.refusal.finding)
                raise Fault(self._body.refusal.finding)
            body = (
                await asyncio.to_thread(self._body.take, self._headers) if self._body.size else b""
            )
            await self._application(self._scope, receive, send)
        except Fault as fault:
            self._respond_error(fault.finding)
        except Exception as error:
            self._respond_error(self._gateway.recorder.report_bug(error))
        else:
            start, *parts = messages
            kept = [header for header in start["headers"] if header[0] != b"content-length"]
            lines = b"".join(b"%b: %b\r\n" % header for header in kept)
            self._respond(start["status"], lines, [part.get("body", b"") for part in parts])

    def _respond_error(self, finding: Finding) -> None:
        body = msgspec.json.encode(error_document(finding, None))
        self._respond(http_status(finding), error_headers(finding), [body])

    def _respond(self, status: int, headers: bytes, body: list[bytes]) -> None:
        self.claim.release()
        if self._connection is not None:
            self._connection.respond(status, headers, body)
