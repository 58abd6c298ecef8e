"""The findings for a request that cannot be read, whatever its protocol."""

from typing import Any

from clearspan_engines.findings.catalogue.requests import (
    MALFORMED_REQUEST,
    REQUEST_HALF_SENT,
    REQUEST_TOO_LARGE,
)
from clearspan_engines.findings.finding import Fault, Finding


def malformed(message: str, hint: str, **context: Any) -> Fault:
    return Fault(MALFORMED_REQUEST(message, hint, **context))


def too_large(problem: str, flag: str, limit: int, **context: Any) -> Fault:
    """Refuse what is larger than a flag allows. `problem` has `{}` where the limit goes."""
    before, _, after = problem.rpartition("{}")
    message = f"{before}{limit}{after}, the value of {flag}"
    hint = f"send less, or raise {flag}"
    return Fault(REQUEST_TOO_LARGE(message, hint, setting=flag, limit=limit, **context))


def half_sent(problem: str, limit_secs: float) -> Finding:
    return REQUEST_HALF_SENT(
        f"{problem}; --half-sent-secs is {limit_secs:g}",
        "check the client's network, and that it sends as many bytes as it declares",
        setting="--half-sent-secs",
        limit=limit_secs,
    )
