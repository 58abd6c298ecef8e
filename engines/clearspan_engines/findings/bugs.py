"""The finding for an exception in clearspan's own code, in the gateway or in a worker."""

import traceback
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .catalogue.workers import INTERNAL_ERROR
from .finding import MAX_TRACEBACK_CHARS, Finding, clip


def bug_finding(message: str, error: BaseException, **context: Any) -> Finding:
    hint = "this is a bug in clearspan; report it with the trace"
    if stack := traceback.extract_tb(error.__traceback__):
        context["where"] = f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"
    text = clip("".join(traceback.format_exception(error)), MAX_TRACEBACK_CHARS)
    return replace(INTERNAL_ERROR(message, hint, **context), traceback=text)
