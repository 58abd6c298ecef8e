"""A finding: the one value that becomes a client's error, a span event and a log line."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

Severity = Literal["info", "warning", "error"]
# These are Triton's error codes, and three of ours. Front ends map them to their own statuses.
Status = Literal[
    "UNKNOWN",
    "INTERNAL",
    "NOT_FOUND",
    "INVALID_ARG",
    "UNAVAILABLE",
    "UNSUPPORTED",
    "ALREADY_EXISTS",
    "CANCELLED",
    "TOO_LARGE",
    "UNAUTHENTICATED",
    "FORBIDDEN",
]

MAX_TRACEBACK_CHARS = 16_000
_MAX_MESSAGE_CHARS = 4000
_MAX_CONTEXT_CHARS = 500


class Finding(Struct, frozen=True, omit_defaults=True):
    """One fault, blamed on its cause.

    `message` stands alone: it names the model and both sides of the disagreement. `context` holds
    the evidence as JSON values. Its keys `model`, `version`, `tensor` and `where` (`file:line`)
    say which findings are about the same thing.

    Text from a model or a library, such as an exception's, goes after our own words and a ": " in
    `message`, and never into `hint`. That is how --redact knows what to mask.
    """

    code: str
    severity: Severity
    status: Status
    message: str
    hint: str
    context: Mapping[str, Any]
    # These quote the model's code, so /debug shows them only to a caller that has the token.
    source: str = ""  # This is the text of the line that `where` points at.
    traceback: str = ""
    # A model's own error text, unwrapped, which clients get under --error-text=plain. It is for
    # the caller only, so the recorder leaves it out of what it keeps.
    verbatim: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        """The value that is equal for findings of one code about the same thing."""
        facts = (self.context.get(name, "") for name in ("model", "version", "tensor", "where"))
        return (self.code, *map(str, facts))

    def with_status(self, status: Status) -> "Finding":
        return replace(self, status=status)

    def with_severity(self, severity: Severity) -> "Finding":
        return replace(self, severity=severity)

    def with_context(self, **context: Any) -> "Finding":
        """Return a copy with these keys added to its context, or replaced there."""
        return replace(self, context={**self.context, **context})

    def with_origin_of(self, cause: "Finding") -> "Finding":
        """Return a copy that quotes the same source line and traceback as `cause`."""
        return replace(self, source=cause.source, traceback=cause.traceback)


class Code(Struct, frozen=True):
    """An entry of the catalogue. Calling it makes a finding."""

    name: str
    severity: Severity
    status: Status
    summary: str
    explanation: str

    def __call__(self, message: str, hint: str, /, **context: Any) -> Finding:
        evidence = {
            key: _bounded(value) for key, value in context.items() if value not in (None, "")
        }
        return Finding(
            self.name,
            self.severity,
            self.status,
            clip(message, _MAX_MESSAGE_CHARS),
            clip(hint, _MAX_MESSAGE_CHARS),
            evidence,
        )


class Fault(Exception):
    """Carries a finding up to the code that reports it."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


def clip(text: str, limit: int) -> str:
    """Shorten users' text, and make it encodable, since a lone surrogate would break a frame."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _bounded(value: Any) -> Any:
    if isinstance(value, str):
        return clip(value, _MAX_CONTEXT_CHARS)
    if isinstance(value, (list, tuple)):
        return [_bounded(item) for item in value[:64]]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:  # msgpack cannot hold it.
        return f"about 2^{value.bit_length()}"
    return value


def near_match(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` is most likely a misspelling of."""
    by_folded = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name[:200].lower(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def name_list(names: Iterable[str], limit: int = 12) -> str:
    """Quote and join names for a message."""
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more or "none"
