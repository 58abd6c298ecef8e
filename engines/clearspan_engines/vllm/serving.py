"""Serves the OpenAI API with vLLM's own serving layer, which is called in memory through ASGI."""

import asyncio
import json
import os
import re
from time import monotonic
from typing import Any

import msgspec

from ..sdk import Reporter, Responder, WorkerCall, name_list
from ..sdk.codes import OPTION_IGNORED
from ..sdk.llm import OPENAI_ROUTES
from . import openai_body
from .library import KNOWN_OPTIONS, Vllm
from .media import check_media
from .openai_reply import Edit, ReplyRelay
from .request import Inputs, ServingError, Unacceptable, find_adapter
from .timeline import Timeline

_INLINE_BYTES = 64 << 10  # A larger body is prepared on a thread, so that streams go on meanwhile.
_WARNING_INTERVAL_SECS = 60
# Clients that ask for logprobs read them from every chunk, even the first, which has no token.
_EMPTY_LOGPROBS = (b'"logprobs":null', b'"logprobs":{"content":[]}')
_ID_SUFFIX = re.compile(r"[0-9A-Za-z]{1,64}\Z")


class OpenAiServer:
    """Answers the calls that carry a whole request of the OpenAI API."""

    def __init__(self, vllm: Vllm, responder: Responder, reporter: Reporter) -> None:
        self._vllm, self._responder, self._reporter = vllm, responder, reporter
        self._next_warning_at = 0.0

    async def run(self, call: WorkerCall, inputs: Inputs, timeline: Timeline) -> None:
        """Send the whole reply, but do not end the call."""
        path = inputs.element("openai_route").decode(errors="replace")
        if path not in OPENAI_ROUTES or path not in self._vllm.routes:
            served = name_list((each for each in OPENAI_ROUTES if each in self._vllm.routes), 20)
            problem = f"it does not support POST {path[:200]}"
            raise Unacceptable(problem, f"it serves {served}", "model")
        route = OPENAI_ROUTES[path]
        timeline.operation = route.operation
        # vLLM puts its own prefix before this, which makes the reply's id that of the request.
        id = found[0] if (found := _ID_SUFFIX.search(call.options.id)) else os.urandom(8).hex()
        body, content_type = inputs.element("openai_request"), b"application/json"
        edits: list[Edit] = []
        if route.takes_form:
            content_type = inputs.element("openai_content_type")
        elif len(body) <= _INLINE_BYTES:
            body, edits = self._prepare(call, path, id, body)
        else:
            body, edits = await asyncio.to_thread(self._prepare, call, path, id, body)
        headers = [(b"content-type", content_type), (b"x-request-id", id.encode())]
        relay = ReplyRelay(call, self._responder, timeline, edits)
        try:
            await _post(self._vllm.app, path, headers, body, relay)
        except Exception:
            if relay.has_sent or not timeline.begin_retry():
                raise
            relay = ReplyRelay(call, self._responder, timeline, edits)
            await _post(self._vllm.app, path, headers, body, relay)

    def _prepare(
        self, call: WorkerCall, path: str, id: str, body: bytes
    ) -> tuple[bytes, list[Edit]]:
        """Return the body for vLLM, and the edits that its reply needs."""
        vllm, fields = self._vllm, openai_body.read_body(body)
        asked = served = str(fields.get("model") or vllm.name)
        if (adapter := fields.pop("lora_name", None)) is not None:
            served = find_adapter(str(adapter), vllm.adapters).lora_name
        elif served not in vllm.adapters:
            served = vllm.name
        fields["model"] = served
        if path in KNOWN_OPTIONS:
            self._warn_of(call, openai_body.find_ignored(fields, KNOWN_OPTIONS[path]))
            openai_body.limit_to_context(fields, vllm.max_model_len)
        if path == "/v1/responses":
            fields["request_id"] = OPENAI_ROUTES[path].id_prefix + id
        elif path == "/v1/embeddings":
            openai_body.unify_embedding_input(fields, vllm.token_ids)
        check_media(fields, vllm.media_hosts, may_read_files=vllm.reads_media_files)
        edits = [] if asked == served else [(_model_field(served), _model_field(asked))]
        if path == "/v1/chat/completions" and fields.get("logprobs") and fields.get("stream"):
            edits.append(_EMPTY_LOGPROBS)
        return json.dumps(fields).encode(), edits

    def _warn_of(self, call: WorkerCall, ignored: list[str]) -> None:
        if ignored and monotonic() >= self._next_warning_at:
            self._next_warning_at = monotonic() + _WARNING_INTERVAL_SECS
            ignored = [name[:100] for name in ignored]
            finding = self._reporter.finding(
                OPTION_IGNORED,
                f"model `{self._reporter.model}` ignored {name_list(ignored)} in a request, "
                "because this vLLM has no such option",
                "remove it from the client, or look up the option that has taken its place",
                parameter=ignored[0],
            )
            self._reporter.report(finding, (call.id,))


def _model_field(name: str) -> bytes:
    return b'"model":' + msgspec.json.encode(name)


async def _post(
    app: Any, path: str, headers: list[tuple[bytes, bytes]], body: bytes, relay: ReplyRelay
) -> None:
    """Make one request of an ASGI application, and give its reply to `relay`."""
    unread, disconnected = [body], asyncio.Event()

    async def receive() -> dict[str, Any]:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        await disconnected.wait()
        return {"type": "http.disconnect"}

    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": headers,
    }
    task = asyncio.ensure_future(app(scope, receive, relay.send))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        # vLLM stops the tasks that it started only when it sees its client leave.
        disconnected.set()
        await asyncio.gather(task, return_exceptions=True)
        raise
    except TypeError as error:  # vLLM's own server puts this down to the request too.
        raise ServingError(str(error), 400, None) from error
    relay.finish()
