"""A finding in the form that OpenAI's clients read."""

from typing import Any

from clearspan_engines.findings.finding import Finding

from ...tracing.records import Record
from ..errors import HTTP_STATUS, ErrorFormat


def openai_error(finding: Finding, record: Record | None, errors: ErrorFormat) -> dict[str, Any]:
    """Our own fields go inside `error`, since that is the part which those clients keep."""
    ours = errors.document(finding, record)
    is_clients = HTTP_STATUS[finding.status] < 500
    theirs = {
        "message": ours.pop("error"),
        "type": "invalid_request_error" if is_clients else "server_error",
        "param": finding.context.get("parameter"),
    }
    return {"error": theirs | ours}


def error_for_path(path: str, finding: Finding, errors: ErrorFormat) -> dict[str, Any]:
    """For a request that is not an inference, in the form that the clients of its path read."""
    if path.startswith("/v1/"):
        return openai_error(finding, None, errors)
    return errors.document(finding, None)
