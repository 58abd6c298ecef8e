"""Headless Chromium, through Playwright, and a record of all that it should not have done."""

from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from . import needs
from .launch import HOST
from .util import TIMEOUT

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost , EXCLUDE 127.0.0.1",
]
WIDE, NARROW = {"width": 1440, "height": 900}, {"width": 390, "height": 844}


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    binary = needs.program("chromium")
    playwright.expect.set_options(timeout=1000 * TIMEOUT)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=str(binary), args=FLAGS)


@contextmanager
def watched_page(browser, **options):
    """A tab with no cookies. Its `complaints` are errors in its log and requests to other hosts."""
    context = browser.new_context(**{"viewport": WIDE, **options})
    context.set_default_timeout(1000 * TIMEOUT)
    page = context.new_page()
    page.complaints = []

    def on_message(message):
        if message.type in ("error", "warning"):
            page.complaints.append(message.text)

    def on_request(request):
        if urlsplit(request.url).hostname not in (None, HOST):
            page.complaints.append(f"a request to {request.url}")

    page.on("console", on_message)
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.on("request", on_request)
    try:
        yield page
    finally:
        context.close()


def overflows_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def overlapping_labels(page, selector="svg text"):
    """List the pairs of visible texts that are printed over each other."""
    script = """labels => labels
        .map(label => [label.textContent, label.getBoundingClientRect()])
        .filter(([, box]) => box.width)
        .flatMap(([text, a], index, all) => all.slice(0, index)
            .filter(([, b]) => a.left < b.right - 1 && b.left < a.right - 1
                && a.top < b.bottom - 3 && b.top < a.bottom - 3)
            .map(([other]) => [other, text]))"""
    return page.eval_on_selector_all(selector, script)
