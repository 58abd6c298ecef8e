"""Reads which model an OpenAI request is for, and who says that they sent it."""

from email import message_from_bytes
from email.policy import HTTP
from typing import NamedTuple

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.findings.finding import Fault

from ...transport.refusals import malformed
from ..json_codec.documents import read_fields

_MAX_CHARS = 8192


class Addressing(NamedTuple):
    """The fields `model` and `user`. One that is left out is empty."""

    model: str
    user: str


def bad_model_field(problem: str) -> Fault:
    hint = "name one of those that GET /v1/models lists"
    return malformed(f"`model` {problem}", hint, parameter="model")


def read_json_addressing(body: bytes, max_depth: int) -> Addressing:
    try:
        fields = read_fields(body, max_depth)
    except Fault as fault:
        if fault.finding.code != MALFORMED_REQUEST.name:
            raise
        # The decoder's own hints are about KServe's bodies.
        raise Fault(replace(fault.finding, hint="send one JSON object, in UTF-8")) from None
    model, user = fields.get("model"), fields.get("user")
    if not isinstance(model, str | None):
        raise bad_model_field("is not a string")
    return Addressing(model or "", user[:_MAX_CHARS] if isinstance(user, str) else "")


def read_form_addressing(body: bytes, content_type: bytes) -> Addressing:
    form = message_from_bytes(b"content-type: %b\r\n\r\n%b" % (content_type, body), policy=HTTP)
    if form.get_content_type() != "multipart/form-data" or not form.is_multipart():
        hint = "send the audio as a form's field `file`, as `curl -F file=@speech.wav` does"
        raise malformed("the body is not multipart/form-data", hint)
    values = {"model": "", "user": ""}
    for part in form.iter_parts():
        name = part.get_param("name", header="content-disposition")
        if name in values and isinstance(value := part.get_payload(decode=True), bytes):
            values[name] = value[:_MAX_CHARS].decode(errors="replace")
    return Addressing(**values)
