"""The console's routes, and the checks and headers that they all get."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from ..readers.base import Reader, ReadError
from ..render.html.stylesheet import shared_css
from .access import ConsoleAccess
from .layout import bare_page, console_page
from .pages import problems
from .pages.findings import findings_page
from .pages.model import model_page
from .pages.overview import overview_page
from .pages.request import request_page
from .pages.requests import requests_page
from .pages.running import KEPT_READINGS, running_page
from .recent_answers import RecentAnswers
from .search import search_target
from .visit import ParameterError, View, Visit

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_READS = ["GET", "HEAD"]


def console_application(open_reader: Callable[[], Reader], access: ConsoleAccess) -> FastAPI:
    """Make the application. Each visit gets a reader of its own, since a reader keeps state."""
    app = FastAPI(openapi_url=None)
    overviews, diagnoses, baselines = (RecentAnswers(fresh_secs) for fresh_secs in (2, 5, 20))

    def visit_of(request: Request) -> Visit:
        parameters = dict(request.query_params)
        parameters.pop("token", None)  # No link may pass it on.
        part = parameters.pop("part", "")
        path = "/" + request.scope["path"].lstrip("/")  # With two slashes, a link names a host.
        return Visit(open_reader(), path, parameters, part)

    def add_page(path: str, page: Callable[..., View]) -> None:
        def show(request: Request) -> Response:
            visit = visit_of(request)
            view = _view_or_problem(visit, partial(page, visit, **request.path_params))
            return HTMLResponse(console_page(visit, view), view.status)

        app.add_api_route(path, show, methods=_READS)

    def refusal(request: Request, *, is_public: bool) -> View | None:
        if not access.knows_host(host := request.headers.get("host", "")):
            return problems.unknown_host(host)
        if not (is_public or access.is_signed_in(request)):
            return problems.signed_out(visit_of(request), had_token="token" in request.query_params)
        return None if request.method in _READS else problems.read_only()

    @app.middleware("http")
    async def guard(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # The sign-in page needs its styles, and a probe has no token.
        is_public = (
            request.scope["path"].startswith("/static/") or request.scope["path"] == "/health"
        )
        if refused := refusal(request, is_public=is_public):
            response: Response = HTMLResponse(bare_page(refused), refused.status)
        else:
            response = await call_next(request)
            if access.link_has_token(request):
                access.leave_cookie(request, response)
        response.headers.update(_HEADERS)
        response.headers["Cache-Control"] = "no-cache" if is_public else "no-store"
        return response

    @app.api_route("/health", methods=_READS)
    async def health() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/search")
    @app.get("/traces/")
    @app.get("/requests")
    def search(request: Request) -> Response:
        return RedirectResponse(search_target(visit_of(request)), HTTPStatus.SEE_OTHER)

    @app.get("/static/shared.css")
    async def shared_styles() -> Response:
        return Response(shared_css(), media_type="text/css")

    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    add_page("/", partial(overview_page, overviews=overviews, diagnoses=diagnoses))
    add_page("/models/{model}", partial(model_page, diagnoses=diagnoses))
    add_page("/findings", findings_page)
    add_page("/running", partial(running_page, readings=deque(maxlen=KEPT_READINGS)))
    add_page("/traces", requests_page)
    add_page("/traces/{id:path}", partial(request_page, baselines=baselines))
    add_page("/{path:path}", lambda visit, path: problems.no_such_page(visit))
    return app


def _view_or_problem(visit: Visit, page: Callable[[], View]) -> View:
    try:
        return page()
    except ParameterError as error:
        return problems.bad_parameter(visit, error)
    except ReadError as error:
        return problems.unreadable(visit, error)
