"""A finding in the form that OpenAI's clients read."""

from typing import Any

from clearspan_engines.contract.findings import Finding

from ...tracing.records import Record
from ..errors import HTTP_STATUS, error_document


def openai_error(finding: Finding, record: Record | None) -> dict[str, Any]:
    """Our own fields go inside `error`, since that is the part which those clients keep."""
    ours = error_document(finding, record)
    is_clients = HTTP_STATUS[finding.status] < 500
    theirs = {
        "message": ours.pop("error"),
        "type": "invalid_request_error" if is_clients else "server_error",
        "param": finding.context.get("parameter"),
    }
    return {"error": theirs | ours}


def error_at(path: str, finding: Finding) -> dict[str, Any]:
    """For a request that is not an inference, in the form that the clients of its path read."""
    return (openai_error if path.startswith("/v1/") else error_document)(finding, None)
