"""Reads the reply of a model that writes the OpenAI API's bodies itself."""

import re

from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.openai import EVENT_STREAM
from clearspan_engines.protocol.tensors import Tensor, unpack_elements

from ..errors import JSON

_MEDIA_TYPE = re.compile(r"[ -~]{1,200}")
_EVENTS = re.compile(rb"(?:data|event|): .*\n\n", re.DOTALL)
_DONE = b"data: [DONE]\n\n"
_LAST_RESPONSE_EVENTS = (b"event: response.completed\n", b"event: response.incomplete\n")


class PassthroughReply:
    """Gathers the pieces of one reply, and says which of them may be written."""

    def __init__(self) -> None:
        self.is_stream = False
        self.content_type_line = JSON
        self._has_type = False
        self._held: list[bytes] = []

    def add(self, outputs: list[Tensor] | None, response: Response) -> None:
        if response.parameters:
            media_type = str(response.parameters.get("content_type", ""))
            if _MEDIA_TYPE.fullmatch(media_type):  # A model's text must not end the header line.
                self._set_type(media_type)
        for tensor in outputs or ():
            if tensor.name == "openai_response":
                self._held += unpack_elements(tensor.data)
        # An ensemble passes on no response parameter, so there the first piece has to tell.
        if self._held and not self._has_type:
            self._set_type(EVENT_STREAM if _EVENTS.match(self._held[0]) else "application/json")

    def _set_type(self, media_type: str) -> None:
        self._has_type = True
        self.is_stream = media_type.startswith(EVENT_STREAM)
        self.content_type_line = b"content-type: %b\r\n" % media_type.encode()

    def take(self, *, final: bool) -> bytes:
        """Return the pieces that were added since the last time.

        A stream's last event waits for the call's end. Clients hang up once they have read it, and
        the request would then be recorded as cancelled.
        """
        held = self._held
        if not final and held and _ends_stream(held[-1]):
            return b""
        self._held = []
        return b"".join(held)


def _ends_stream(piece: bytes) -> bool:
    return piece.endswith(_DONE) or piece.startswith(_LAST_RESPONSE_EVENTS)
