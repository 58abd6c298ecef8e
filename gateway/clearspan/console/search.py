"""Decides where the search box leads."""

from contextlib import suppress
from dataclasses import replace

from clearspan_engines.findings.catalogue import CATALOGUE

from ..readers.base import ReadError
from .visit import Visit


def search_target(visit: Visit) -> str:
    """Return the URL of the model, the finding's code or the request that was typed."""
    text = visit.text("id")
    # The page that this leads to explains a failure better than a redirect could.
    with suppress(ReadError):
        if text and visit.reader.get("models", model=text)["models"]:
            return visit.model_url(text)
        # A client's own ID may hold `..`, which a browser would resolve if it were in a path.
        if "." in text:
            return visit.request_url(visit.reader.trace(text)["span_id"])
    if text in CATALOGUE:
        return visit.finding_url(text)
    return visit.request_url(text) or replace(visit, path="/traces").here()
