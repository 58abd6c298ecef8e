"""Turns the HTTP reply of vLLM's serving layer into a call's responses. This needs no vLLM."""

import json
from typing import Any

from ..sdk import Parameters, Responder, WorkerCall
from ..sdk.llm import EVENT_STREAM
from .choices import tensor
from .request import ServingError, wait_for_reader
from .timeline import Timeline

# An edit pairs a JSON field as vLLM writes it with the same field as the client expects it. A
# model's text cannot look like such a field, since its quotes are escaped.
Edit = tuple[bytes, bytes]

_ERROR_EVENT = b'data: {"error"'
# The gateway's own chunks, for other models, all have `usage`, so clients may read it unchecked.
_NO_USAGE = b',"usage":null}\n\n'


class ReplyRelay:
    """Passes a stream's events on as they come, and keeps any other body until its end."""

    def __init__(
        self,
        call: WorkerCall,
        responder: Responder,
        timeline: Timeline,
        edits: list[Edit],
    ) -> None:
        """Prepare for a reply, to each of whose events or whole body the `edits` apply."""
        self._call, self._responder, self._timeline = call, responder, timeline
        self._edits = edits
        self._status = 0
        self._content_type = ""
        self._is_stream = self.has_sent = False
        self._held: list[bytes] = []
        self._error: ServingError | None = None

    async def send(self, message: dict[str, Any]) -> None:
        """Take one of the application's ASGI messages."""
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._content_type = dict(message["headers"]).get(b"content-type", b"").decode()
            self._is_stream = self._content_type.startswith(EVENT_STREAM)
            return
        piece = message.get("body", b"")
        if not piece or self._error is not None:
            return
        if self._is_stream and piece.startswith(_ERROR_EVENT):
            self._error = _read_error(piece.removeprefix(b"data:"), 500)
            return
        if self._is_stream and piece.startswith(b"data: {") and b'"usage":' not in piece:
            piece = piece.removesuffix(b"}\n\n") + _NO_USAGE
        for written, expected in self._edits:
            piece = piece.replace(written, expected, 1)
        self._held.append(piece)
        # Events wait for the first token, so that an early error still sets the reply's status. A
        # keep-alive comment cannot wait.
        if self._is_stream and (self._timeline.has_output or piece.startswith(b":")):
            self._send_held()
            await wait_for_reader(self._call)

    def finish(self) -> None:
        """Send what is left of the reply, or raise the error that vLLM gave."""
        if self._status >= 400:
            self._error = _read_error(b"".join(self._held), self._status)
        if self._error is not None:
            raise self._timeline.failure or self._error
        self._send_held()

    def _send_held(self) -> None:
        if self._held:
            outputs = [tensor("openai_response", [b"".join(self._held)])]
            first: Parameters = {"content_type": self._content_type}
            self._held.clear()
            self._responder.send(
                self._call, outputs, None, None if self.has_sent else first, False, None
            )
            self.has_sent = True


def _read_error(body: bytes, status: int) -> ServingError:
    try:
        error = json.loads(body)["error"]
        return ServingError(error["message"], int(error["code"]), error.get("param"))
    except (ValueError, KeyError, TypeError):  # Starlette's own refusals are plain text.
        return ServingError(body.decode(errors="replace"), status, None)
