"""The page of one request."""

from ...render.html.elements import element
from ..visit import View, Visit


def request_page(visit: Visit, id: str) -> View:
    trace = visit.reader.trace(id)
    return View(trace["span_id"], [element("h1", trace["span_id"])])
