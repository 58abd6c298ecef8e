"""Parts that several of the console's pages show."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .. import wording
from ..render.html.components import badge, link, notice, prose, sentence
from ..render.html.elements import Content, element
from ..render.stage_wording import stage_phrase
from ..tracing.schema import Document
from .layout import refreshing
from .visit import Visit, time_parameter

_STATE_TONES = {"ready": "ok", "loading": "info", "down": "error", "failed": "error"}
_HOUR_NS = 3600 * 10**9
# A live page waits this many times as long as it took, so a costly one does not load the server.
_WAIT_FACTOR = 8
NOT_NAMED = "(not named)"


def page_title(title: str, *beside: Content, below: Content = None) -> Element:
    return element(
        "div.title",
        element("h1", title),
        *beside,
        element("p", below) if below not in (None, "") else None,
    )


def state_of(visit: Visit, entry: Document | None) -> str:
    """Name a model's state. One that only the history has may serve elsewhere in the fleet."""
    return str(entry["state"]) if entry else "not here" if visit.reader.is_live else "stopped"


def state_badge(state: str, *, has_problem: bool) -> Element:
    tone = _STATE_TONES.get(state, "plain")
    return badge("error", "problem") if has_problem and tone != "error" else badge(tone, state)


def request_link(visit: Visit, span_id: str) -> Element:
    return element("a.mono", wording.short_id(span_id), href=visit.request_url(span_id))


def what_to_do(hint: str) -> Element:
    return element("p", element("b", "What to do: "), *sentence(hint))


def failed_share(group: Document) -> Element:
    if not group["errors"]:
        return element("span.faint", "0")
    return element("b.failures", wording.percent(group["errors"] / group["count"]))


def gap_notices(*documents: Document) -> Iterator[Element]:
    gaps = (gap for document in documents for gap in document.get("incomplete", ()))
    for gap in dict.fromkeys(gaps):
        yield notice("warning", "This may be incomplete", f"That is because {gap}.")


def no_traffic(visit: Visit, model: str = "") -> Element:
    """Say that the range has no requests, and link to the last hour that has some."""
    latest = visit.reader.get("traces", model=model, limit=1)["traces"]
    if latest and latest[0]["status"] == "running":
        running = element("p", link(visit.url("/running"), "See what is running"))
        return notice("plain", "No request has ended in this time range", running)
    if latest and not visit.window.since_ns <= latest[0]["start_ns"] <= visit.window.until_ns:
        end_ns = latest[0]["start_ns"] + latest[0]["duration_ns"]
        url = visit.here(
            since=time_parameter(end_ns - _HOUR_NS), until=time_parameter(end_ns + 10**9)
        )
        advice: list[Content] = [
            f"The last activity was at {wording.clock(end_ns)}. ",
            link(url, "Show that hour"),
        ]
    elif visit.reader.is_live:
        advice = ["Send a request to the server, or choose a longer range."]
    else:
        advice = ["Choose a longer range."]
    return notice("plain", "There is no request in this time range", element("p", *advice))


def live(visit: Visit, region: Element, least_secs: float, *, is_on: bool) -> Element:
    """Have the browser refresh a region of this page periodically, if `is_on`."""
    secs = max(least_secs, round(_WAIT_FACTOR * visit.elapsed_secs, 1))
    return refreshing(region, visit.here(part=region.get("id")), secs) if is_on else region


def live_switch(visit: Visit, *, is_on: bool, **changes: object) -> Element:
    """Make the button that starts or stops a page's refreshing."""
    button = element(
        "a.button",
        "Pause" if is_on else "Follow live",
        href=visit.here(live=int(not is_on), **changes),
    )
    return element("span.buttons.switch", badge("running", "live") if is_on else None, button)


def stage_cell(part: Document) -> Element:
    """Name a part of a critical path."""
    phrase = stage_phrase(part)
    return element("span", *prose(phrase[0].upper() + phrase[1:]))
