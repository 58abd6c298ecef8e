"""The file that `trace --html` writes: a request's page, with no script and nothing to load."""

from base64 import b64encode
from datetime import UTC, datetime
from hashlib import sha256

from ...tracing.schema import Document
from .elements import element, html_document
from .request.facts import RequestReport
from .request.page import request_content, request_title
from .stylesheet import shared_css


def render_html(
    trace: Document, baseline: Document | None = None, baseline_problem: str = ""
) -> str:
    report = RequestReport(trace, baseline, baseline_problem, clock=_utc_clock)
    style = element("style")
    style.text = shared_css()
    digest = b64encode(sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = (element("meta", http_equiv="Content-Security-Policy", content=policy), style)
    return html_document(request_title(report), head, [element("main", *request_content(report))])


def _utc_clock(wall_ns: int) -> str:
    """Name the day and the zone, since whoever opens the file may be in others."""
    return f"{datetime.fromtimestamp(wall_ns // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC"
