"""An HTTP port: inference goes to its exchanges, and all else to an ASGI application."""

import asyncio
import re
import ssl
from functools import lru_cache, partial
from urllib.parse import unquote

from clearspan_engines.findings.finding import Fault

from ...transport.http1.connection import Http1Connection, RequestHandler, SharedByConnections
from ...transport.http1.heads import RequestHead
from ...transport.http1.write_batcher import WriteBatcher
from ...transport.listener import Listener
from ..admission import UnreadAnswers
from ..exchange import FrontendContext
from ..kserve_grpc import status
from ..kserve_http.exchanges import (
    Generate,
    GenerateStream,
    HttpRoute,
    Infer,
    RequestHeaders,
    read_headers,
)
from ..openai.exchanges import ROUTES as OPENAI_ROUTES
from ..origins import OriginReader
from ..wrong_port import WrongPortReporter
from .asgi import Application, AsgiHandler

_EXCHANGES = {b"infer": Infer, b"generate": Generate, b"generate_stream": GenerateStream}
_INFERENCE = re.compile(
    rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/(%b)/?(?:\?.*)?" % b"|".join(_EXCHANGES)
)
_MAX_CACHED_TARGET_BYTES = 512
PROBES = (b"/v2/health/live", b"/v2/health/ready", b"/health", b"/livez", b"/readyz")


def inference_paths() -> list[str]:
    """List the paths that `_route` knows, as templates."""
    models = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
    kserve = [f"{model}/{action.decode()}" for action in _EXCHANGES for model in models]
    return kserve + [route.template for route in OPENAI_ROUTES.values()]


def _route(target: bytes) -> HttpRoute | None:
    """Find the inference route that a request's target names, if it names one."""
    match = _INFERENCE.fullmatch(target)
    if match is None:
        return OPENAI_ROUTES.get(target.partition(b"?")[0].removesuffix(b"/"))
    model, version, action = match.groups(b"")
    template = f"/v2/models/{{model}}{'/versions/{version}' if version else ''}/{action.decode()}"
    model_name, version_name = (unquote(part.decode(errors="replace")) for part in (model, version))
    return HttpRoute(_EXCHANGES[action], template, model_name[:256], version_name)


def _read_head(origins: OriginReader, head: RequestHead) -> RequestHeaders | None:
    """Read what the head of a POST says about inference. Other routes give None."""
    route = (_cached_route if len(head.target) < _MAX_CACHED_TARGET_BYTES else _route)(head.target)
    return read_headers(route, head.headers, origins) if route else None


_cached_route = lru_cache(maxsize=4096)(_route)


class HttpListener(Listener):
    """Accepts HTTP connections, and chooses each request's handler and any refusal."""

    def __init__(
        self,
        context: FrontendContext,
        application: Application,
        *,
        inference: bool,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Set up a port. One without `inference`, such as the metrics port, asks for no key."""
        wrong_port = WrongPortReporter(context, "http" if inference else "metrics")
        reject = partial(wrong_port.reject, status.failure)
        super().__init__(context.settings.connection_limits, tls, reject)
        self._context = context
        self._application = application
        self._serves_inference = inference
        self._is_guarded = inference and context.access.is_guarded
        self._read_head = partial(_read_head, context.origins)
        self._read_shared_head = lru_cache(maxsize=2048)(self._read_head)
        self._shared = SharedByConnections(
            context.settings.connection_limits,
            self.tracker,
            self._handler,
            UnreadAnswers,
            WriteBatcher(asyncio.get_running_loop().call_soon),
        )

    def _connect(self) -> asyncio.Protocol:
        return Http1Connection(self._shared)

    def _handler(
        self, connection: Http1Connection, head: RequestHead
    ) -> tuple[RequestHandler, Fault | None]:
        headers = None
        if head.method == b"POST" and self._serves_inference:
            headers = (self._read_shared_head if head.is_shared else self._read_head)(head)
        refusal = None
        if self._is_guarded or self.tracker.turned_away:
            refusal = self._refusal(connection, head, is_inference=headers is not None)
        if headers is None:
            return AsgiHandler(self._context, self._application, connection, head), refusal
        return headers.route.exchange(self._context, headers, connection), refusal

    def _refusal(
        self, connection: Http1Connection, head: RequestHead, *, is_inference: bool
    ) -> Fault | None:
        # A crowded server is alive, and an operator must be able to look at it.
        if head.method in (b"GET", b"HEAD") and _needs_no_key(head.target):
            return None
        refusal, access = self.tracker.turned_away.get(connection), self._context.access
        if refusal is None and self._is_guarded:
            refusal = access.check_key(head.headers.get(b"authorization", b""))
            if refusal is None and is_inference:
                refusal = access.check_http("inference", head.headers)
        return refusal


def _needs_no_key(target: bytes) -> bool:
    """Say whether the target is a health probe, or the debug API, which has its own token."""
    return target.partition(b"?")[0] in PROBES or target.startswith(b"/debug/")
