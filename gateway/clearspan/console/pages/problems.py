"""The pages that stand in for one that cannot be shown. Each says what to do."""

from http import HTTPStatus

from ...readers.base import NEEDS_SERVER, UNREACHABLE, ReadError
from ...render.html.components import link, paragraphs
from ...render.html.elements import Content, element
from ..layout import field, hidden_fields, refreshing
from ..visit import ParameterError, View, Visit

_RETRY_SECS = 2


def signed_out(visit: Visit, *, had_token: bool) -> View:
    form = element(
        "form.sign-in",
        field("Debug token", "token", "", type="password", autofocus=True, required=True),
        *hidden_fields(visit, visit.parameters),
        element("button.primary", "Sign in"),
    )
    return _problem(
        HTTPStatus.UNAUTHORIZED,
        "That token is wrong" if had_token else "Sign in",
        "Open the link that `clearspan ui` printed, or paste the debug token here. It is the one "
        "in `--token` or `CLEARSPAN_DEBUG_TOKEN`, or by default in "
        "`~/.config/clearspan/debug-token` on the console's machine.",
        form,
    )


def unknown_host(host: str) -> View:
    return _problem(
        HTTPStatus.FORBIDDEN,
        "The console does not answer to this name",
        f"The request was for the host `{host[:200]}`. If that name is yours, start the console "
        "with `--allow-host NAME`, or the server with `--ui-allow-host NAME`.",
    )


def no_such_page(visit: Visit) -> View:
    way_out = element("p", link(visit.url("/"), "Go to the overview"))
    return _problem(HTTPStatus.NOT_FOUND, "There is no such page", way_out)


def read_only() -> View:
    return _problem(HTTPStatus.METHOD_NOT_ALLOWED, "The console only reads", "Send GET.")


def bad_parameter(visit: Visit, error: ParameterError) -> View:
    names = " and ".join(f"`{name}`" for name in error.names)
    way_out = element(
        "p", link(visit.here(**dict.fromkeys(error.names)), "Show the page without it")
    )
    return _problem(
        HTTPStatus.BAD_REQUEST, "That cannot be shown", f"In {names}: {error}.", way_out
    )


def unreadable(visit: Visit, error: ReadError) -> View:
    """Explain why the server or the folder gave no document."""
    requests = element("p", link(visit.url("/traces"), "List the latest requests"))
    match error.code:
        case "unknown_trace":
            why = (
                "A request is kept until the trace store fills up. A prefix needs four characters."
            )
            return _problem(HTTPStatus.NOT_FOUND, "No recorded request has that ID", why, requests)
        case "unknown_model":
            models = element("p", link(visit.url("/"), "List the models"))
            return _problem(HTTPStatus.NOT_FOUND, "There is no such model", str(error), models)
        case "malformed_request":
            return _problem(HTTPStatus.BAD_REQUEST, "That cannot be shown", str(error))
        case "token_required":
            advice = "Start `clearspan ui` again, with that server's debug token in `--token`."
            return _problem(
                HTTPStatus.BAD_GATEWAY, "The server refuses the console's token", advice
            )
    if error.code == NEEDS_SERVER:
        advice = "This console reads a state folder. For a live view, run `clearspan ui --url URL`."
        return _problem(HTTPStatus.OK, "Only a running server can show this", advice, requests)
    title = "The server does not answer" if error.code == UNREACHABLE else "The data cannot be read"
    view = _problem(HTTPStatus.SERVICE_UNAVAILABLE, title, str(error), "This page keeps trying.")
    retrying = refreshing(element("div", *view.content, id="unreadable"), visit.here(), _RETRY_SECS)
    return view._replace(content=[retrying])


def _problem(status: HTTPStatus, title: str, *content: Content) -> View:
    section = element("section.card.problem", element("h1", title), *paragraphs(content))
    return View(title, [section], status)
