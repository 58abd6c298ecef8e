"""One side of a comparison: a server that answers cases. `private_side.py` starts its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from ..replay.errors import ReplayError
from ..replay.over_grpc import model_metadata
from ..replay.over_http import get_json
from ..replay.resend import ReplaySender
from ..replay.traffic import Case
from ..storage.captures import Capture, CapturedCall
from ..tracing.schema import Document
from .outcomes import Outcome, run_cases

_PROBE_SECS = 10
_MAX_TIMEOUTS_IN_A_ROW = 3
_TRITON_HTTP_PORT, _TRITON_GRPC_PORT = 8000, 8001
_GRPC_HINT = "Streams go over gRPC, so give that server as grpc://HOST:PORT."


@dataclass(frozen=True)
class SendOptions:
    """How requests are sent to both sides."""

    api_key: str = ""
    timeout_secs: float = 60
    concurrency: int = 1
    server_flags: Sequence[str] = ()


class Side:
    """A server that answers cases."""

    def __init__(self, label: str, sender: ReplaySender, concurrency: int) -> None:
        self.label = label
        self.software = ""  # This is the server's name and version, if it is not a private one.
        self.is_given_up = False  # Too many cases have crashed or hung it.
        self._sender = sender
        self._concurrency = concurrency
        self._timeouts_in_a_row = 0
        self._metadata = cache(self._ask_metadata)

    def run(self, cases: Sequence[Case], other: "Side") -> list[list[Outcome]]:
        """Send cases that `other` also gets. Raises ReplayError if the server stops answering."""
        ran = self._send(cases, other)
        for case, outcomes in zip(cases, ran, strict=True):
            timed_out = any(outcome.timed_out for outcome in outcomes)
            self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if timed_out else 0
            if self._timeouts_in_a_row == _MAX_TIMEOUTS_IN_A_ROW:
                raise ReplayError(
                    f"On {self.label}, `{case[0].call.model}` left {_MAX_TIMEOUTS_IN_A_ROW} "
                    f"requests in a row unanswered for {self._sender.timeout_secs:g} s; the last "
                    f"is {case[0].capture.span_id}. If it is only slow, raise --timeout."
                )
        return ran

    def capture_of(self, outcome: Outcome) -> Capture | None:
        """Return what this server captured of a request that it has just answered, if it can."""
        return None

    def findings(self) -> list[Document]:
        """List what this server has reported, if it is one that only this comparison uses."""
        return []

    def serves(self, model: str) -> bool:
        return self._metadata(model) is not None

    def serves_as_earlier(self, call: CapturedCall) -> bool:
        """Say whether a call's version is served, and a later one too."""
        return call.version in self.versions(call.model)[:-1]

    def versions(self, model: str) -> list[str]:
        """List a model's served versions, the latest last. Not every server tells."""
        versions = (self._metadata(model) or {}).get("versions")
        names = map(str, versions) if isinstance(versions, list) else ()
        return sorted(names, key=lambda name: (len(name), name))

    def _send(self, cases: Sequence[Case], other: "Side") -> list[list[Outcome]]:
        def version_of(call: CapturedCall) -> str:
            # A capture does not say if its client chose the version. If both sides also serve a
            # later one, it is taken to have.
            is_chosen = self.serves_as_earlier(call) and other.serves_as_earlier(call)
            return call.version if is_chosen else ""

        return run_cases(self._sender, cases, version_of=version_of, concurrency=self._concurrency)

    def _ask_metadata(self, model: str) -> dict[str, Any] | None:
        url, key = self._sender.url, self._sender.api_key
        if url:
            return get_json(url, f"/v2/models/{model}", key, _PROBE_SECS)
        return model_metadata(self._sender.grpc_url(), model, key)


def server_side(url: str, model: str, options: SendOptions) -> Side:
    """Reach a KServe v2 server, and check that it has the model. Raises ReplayError."""
    key, secs = options.api_key, options.timeout_secs
    is_grpc = url.startswith("grpc")
    about = {} if is_grpc else get_json(url, "/v2", key, _PROBE_SECS)
    if is_grpc:
        sender = ReplaySender("", lambda: url, key, secs, grpc_hint="")
    else:
        is_binary = "binary_tensor_data" in ((about or {}).get("extensions") or ())
        sender = ReplaySender(url, cache(lambda: _grpc_url(url)), key, secs, is_binary, _GRPC_HINT)
    side = Side(url, sender, options.concurrency)
    if about:
        side.software = f"{about.get('name', '')} {about.get('version', '')}".strip()
    if side.serves(model):
        return side
    if about is None:
        raise ReplayError(
            f"{url} does not answer as a KServe v2 server does over HTTP. "
            "For a gRPC port, write grpc://HOST:PORT."
        )
    raise ReplayError(f"{url} does not serve `{model}`, or it is not ready.")


def _grpc_url(url: str) -> str:
    """Find the gRPC address beside an HTTP one: clearspan tells it, and Triton has a default."""
    parts = urlsplit(url)
    ports = (get_json(url, "/debug/ports", "", _PROBE_SECS) or {}).get("ports", {})
    port = ports.get("grpc") or (_TRITON_GRPC_PORT if parts.port == _TRITON_HTTP_PORT else None)
    if port is None:
        raise ReplayError(f"The gRPC port of {url} is not known. {_GRPC_HINT}")
    return f"{parts.scheme}://{parts.netloc.removesuffix(f':{parts.port}')}:{port}"
