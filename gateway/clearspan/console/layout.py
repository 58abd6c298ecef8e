"""What surrounds every page: the navigation, the search box and the time range."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from xml.etree.ElementTree import Element

from .. import wording
from ..render.html.elements import Content, element, html_document
from ..time_arguments import parse_duration
from .visit import RANGE_PARAMETERS, ParameterError, View, Visit

_SECTIONS = {"/": "Overview", "/traces": "Requests", "/findings": "Findings", "/running": "Running"}
_RANGES = ("5m", "15m", "1h", "6h", "24h", "7d")
_DEFAULT_RANGE = "1h"


def console_page(visit: Visit, view: View) -> str:
    top = element("header.top", _brand(visit.url("/")), _navigation(visit), *_tools(visit))
    source = "Server" if visit.reader.is_live else "State folder"
    zone = datetime.now().astimezone().tzname()
    footer = element("footer", f"{source} {visit.reader.place} · Times are in {zone}")
    return _page(view, top, footer)


def bare_page(view: View) -> str:
    """Lay out a page for someone who is not let in, and so must learn nothing of the server."""
    return _page(view, element("header.top", _brand("/")), None)


def hidden_fields(visit: Visit, names: Iterable[str]) -> Iterator[Element]:
    """Make a form keep some of the URL's parameters."""
    for name in names:
        if value := visit.text(name):
            yield element("input", type="hidden", name=name, value=value)


def field(label: str, name: str, value: str, **attributes: object) -> Element:
    return element("label.field", label, element("input", name=name, value=value, **attributes))


def refreshing(region: Element, url: str, secs: float) -> Element:
    """Have the browser replace an element, after a while, with the one of the same ID at `url`."""
    region.set("data-refresh-url", url)
    region.set("data-refresh-secs", str(secs))
    return region


def _page(view: View, top: Element, footer: Content) -> str:
    head = (
        element("link", rel="icon", href="/static/icon.svg"),
        element("link", rel="stylesheet", href="/static/shared.css"),
        element("link", rel="stylesheet", href="/static/console.css"),
        element("link", rel="stylesheet", href="/static/pages.css"),
        # This script is not deferred, so that the page is never painted in the other theme.
        element("script", src="/static/theme.js"),
        element("script", src="/static/console.js", defer=True),
        element("script", src="/static/heat-map.js", defer=True),
    )
    body = (
        element("a.skip", "Skip to the content", href="#content"),
        top,
        element("p.stale", id="stale", role="alert", hidden=True),
        element("main", *view.content, id="content"),
        footer,
    )
    return html_document(view.title, head, body)


def _brand(href: str) -> Element:
    icon = element("img", src="/static/icon.svg", alt="", width=22, height=22)
    return element("a.brand", icon, element("span", "clearspan"), href=href, aria_label="clearspan")


def _navigation(visit: Visit) -> Element:
    section = f"/{visit.path.split('/')[1]}".replace("/models", "/")
    links = (
        element("a", name, href=visit.url(path), aria_current="page" if path == section else None)
        for path, name in _SECTIONS.items()
    )
    return element("nav", *links, aria_label="Pages")


def _tools(visit: Visit) -> Iterator[Element]:
    label = "Find an ID, model or code"
    box = element(
        "input",
        type="search",
        name="id",
        id="search",
        placeholder=label,
        aria_label=label,
        required=True,
    )
    kept = hidden_fields(visit, RANGE_PARAMETERS)
    yield element("form.search", box, *kept, action="/search", role="search")
    yield _range_menu(visit)
    yield element("button.theme", "◐", id="theme", type="button", aria_label="Switch the theme")


def _range_label(visit: Visit, age: str) -> str:
    with suppress(ValueError):
        parse_duration(age)
        return f"Last {age}"
    try:
        until = wording.clock(visit.window.until_ns) if visit.text("until") else "now"
        return f"{wording.clock(visit.window.since_ns)} to {until}"
    except ParameterError:
        return "Time range"


def _range_menu(visit: Visit) -> Element:
    since, until = (visit.text(name) for name in RANGE_PARAMETERS)
    current = "" if until else since or _DEFAULT_RANGE
    presets = (
        element(
            "a.button",
            age,
            href=visit.here(since=None if age == _DEFAULT_RANGE else age, until=None),
            aria_current="true" if age == current else None,
        )
        for age in _RANGES
    )
    form = element(
        "form.stack",
        field("From", "since", since, placeholder="90m, 14:05 or 2026-03-01T14:05"),
        field("To", "until", until, placeholder="now"),
        *hidden_fields(visit, (name for name in visit.parameters if name not in RANGE_PARAMETERS)),
        element("button.primary", "Show"),
    )
    summary = element("summary.button", _range_label(visit, current))
    menu = element("div.menu", element("div.buttons", *presets), form)
    return element("details.range", summary, menu, id="range")
