"""Hands a request to an ASGI application. Its body and its answer are buffered whole."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec

from clearspan_engines.findings.finding import Fault, Finding

from ...tasks import Tasks
from ...tracing.recorder import internal_error
from ...transport.http1.body import Chunks
from ...transport.http1.connection import Http1Connection
from ...transport.http1.heads import RequestHead
from ..admission import Reservation
from ..errors import error_headers, http_status
from ..exchange import FrontendContext
from ..kserve_http.content_coding import unpack
from ..management import MANAGEMENT_QUEUE
from ..openai.errors import error_for_path

Application = Callable[[Any, Any, Any], Awaitable[None]]
_tasks = Tasks()


class AsgiHandler:
    """The `RequestHandler` for one request that is not inference."""

    def __init__(
        self,
        context: FrontendContext,
        application: Application,
        connection: Http1Connection,
        head: RequestHead,
    ) -> None:
        self._context = context
        self._application = application
        self._connection: Http1Connection | None = connection
        self._headers = head.headers
        self.reservation = Reservation(context.budget, "")
        self._is_running = False
        path, _, query = head.target.partition(b"?")
        self._path = unquote(path.decode(errors="replace"))
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": "GET" if head.method == b"HEAD" else head.method.decode(),
            "path": self._path,
            "raw_path": path,
            "query_string": query,
            "headers": list(head.headers.items()),
            "client": (connection.peer, 0),
        }

    def start(self, chunks: Chunks, size: int) -> None:
        self._is_running = True
        _tasks.spawn(self._run(chunks))

    def refuse(self, fault: Fault) -> None:
        self._context.core.report(fault.finding)
        self._respond_error(fault.finding)

    def pause(self, paused: bool) -> None:
        """Do nothing, because the response is written in one piece."""

    def disconnected(self) -> None:
        self._connection = None
        if not self._is_running:
            self.reservation.release()

    async def _run(self, chunks: Chunks) -> None:
        messages: list[Any] = []

        async def receive() -> Any:
            return {"type": "http.request", "body": body}

        async def send(message: Any) -> None:
            messages.append(message)

        try:
            body, context = b"", self._context
            if chunks:
                work = partial(unpack, chunks, self._headers, context.settings)
                body = await context.offloader.run(MANAGEMENT_QUEUE, work, self.reservation)
            await self._application(self._scope, receive, send)
        except Fault as fault:
            self.refuse(fault)
        except Exception as error:
            self._context.core.report(bug := internal_error(error))
            self._respond_error(bug)
        else:
            start, *parts = messages
            kept = [header for header in start["headers"] if header[0] != b"content-length"]
            lines = b"".join(b"%b: %b\r\n" % header for header in kept)
            self._respond(start["status"], lines, [part.get("body", b"") for part in parts])

    def _respond_error(self, finding: Finding) -> None:
        body = msgspec.json.encode(error_for_path(self._path, finding, self._context.errors))
        self._respond(http_status(finding), error_headers(finding), [body])

    def _respond(self, status: int, headers: bytes, body: list[bytes]) -> None:
        self.reservation.release()
        if self._connection is not None:
            self._connection.respond(status, headers, body)
