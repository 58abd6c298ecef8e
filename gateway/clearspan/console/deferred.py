"""Keeps pages quick: a slow section is sent as a placeholder, and the browser fetches it later."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

from ..render.html.components import card
from ..render.html.elements import element
from .layout import refreshing
from .visit import Visit

_BUDGET_SECS = 0.5
# A section that the browser fetches holds up nothing else, so it may wait longer.
_PART_BUDGET_SECS = 1.5


def secs_left(visit: Visit, budget_secs: float = _BUDGET_SECS) -> float:
    """Return the time for which a visit may still wait for an answer."""
    return max(0, (_PART_BUDGET_SECS if visit.part else budget_secs) - visit.elapsed_secs)


def placeholder(visit: Visit, id: str, title: str) -> Element:
    waiting = card(title, element("p.busy", "Loading…"), id=id)
    return refreshing(waiting, visit.here(part=id), 0)


def empty_section(id: str) -> Element:
    """Make a section that shows nothing. The browser needs its ID in order to replace a region."""
    return element("div", id=id, hidden=True)


def section_if_in_time(
    visit: Visit, id: str, title: str, build: Callable[[], Element | None]
) -> Element:
    """Build a section, or its placeholder if time is up. The page must answer `?part=ID` too."""
    if visit.part != id and visit.elapsed_secs > _BUDGET_SECS:
        return placeholder(visit, id, title)
    section = build()
    return empty_section(id) if section is None else section
