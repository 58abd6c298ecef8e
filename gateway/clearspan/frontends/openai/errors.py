"""A finding in the form that OpenAI's clients read."""

from typing import Any

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.openai import OPENAI_ROUTES

from ...tracing.records import Record
from ..errors import HTTP_STATUS, ErrorFormat


def openai_error(finding: Finding, record: Record | None, errors: ErrorFormat) -> dict[str, Any]:
    """Make an error body. Our own fields go inside `error`, the part that those clients keep."""
    ours = errors.document(finding, record)
    is_clients = HTTP_STATUS[finding.status] < 500
    theirs = {
        "message": ours.pop("error"),
        "type": "invalid_request_error" if is_clients else "server_error",
        "param": finding.context.get("parameter"),
    }
    return {"error": theirs | ours}


def is_openai_path(path: str) -> bool:
    return path.startswith("/v1/") or path in OPENAI_ROUTES


def error_for_path(path: str, finding: Finding, errors: ErrorFormat) -> dict[str, Any]:
    """Make the error body for a request that is not inference, as its path's clients expect."""
    if is_openai_path(path):
        return openai_error(finding, None, errors)
    return errors.document(finding, None)
