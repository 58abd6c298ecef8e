"""Finds the capture that an ID names, and the calls that are needed to run one of its steps."""

from contextlib import suppress
from dataclasses import dataclass

from clearspan_engines.findings.finding import name_list

from ..readers.base import Reader, ReadError, refusal
from ..storage.captures import Capture, CapturedCall, CaptureSummary, not_captured
from ..tracing.schema import Document
from .capture_source import CaptureSource, list_captures, read_capture
from .errors import ReplayError

_NO_TRACE_CODES = ("unknown_trace", "search_incomplete")


@dataclass(frozen=True)
class FoundCapture:
    """A request's capture, and its trace unless that has aged out."""

    capture: Capture
    trace: Document | None

    @property
    def findings(self) -> list[Document]:
        return self.trace["findings"] if self.trace else []

    def call_of(self, model: str) -> CapturedCall:
        """Return a model's first blamed call, or else its first. Raises ReplayError."""
        capture = self.capture
        calls = {call.model: call for call in reversed(capture.calls())}
        if model in calls:
            return calls[model]
        for call in capture.shared:
            if call.model == model:
                raise ReplayError(
                    f"Its whole batch made the call to `{model}`, which is kept with request "
                    f"{call.kept_in}. Give that ID."
                )
        raise ReplayError(
            f"This request made no call to `{model}`. Its models are {name_list(reversed(calls))}."
        )

    def blamed_model(self) -> str:
        """Name the model that the first finding blames, or the client's if there is none."""
        calls = self.capture.calls()
        if self.findings:
            return str(self.findings[0]["context"].get("model") or calls[0].model)
        # A failure is passed up to every caller, so it began in the deepest call.
        blamed = [call for call in calls if call.blamed and not call.cancelled]
        return max(blamed, key=lambda c: (len(c.callers), c.start_ns), default=calls[0]).model


def find_capture(reader: Reader, source: CaptureSource, id: str) -> FoundCapture:
    """Find a capture through its trace, or else by its own IDs. Raises ReadError or ReplayError."""
    trace = _trace_or_error(reader, id)
    if not isinstance(trace, ReadError):
        if trace["status"] == "running":
            raise ReplayError("That request is still running. It is captured when it ends.")
        if capture := read_capture(source, trace["span_id"]):
            return FoundCapture(capture, trace)
    # The trace has aged out, or the ID also names a later request, such as a replay.
    named: list[CaptureSummary] = []
    mode = ""
    with suppress(ReplayError):  # An older server cannot search its captures.
        named, mode = list_captures(source, "", 1, id.strip())
    if named and (capture := read_capture(source, named[0].span_id)):
        own = _trace_or_error(reader, capture.span_id)
        return FoundCapture(capture, None if isinstance(own, ReadError) else own)
    if not isinstance(trace, ReadError):
        finding = not_captured(trace["span_id"], mode)
        raise refusal(finding.message, finding.hint, finding.code)
    if trace.code or not list_captures(source, "", 1)[0]:
        raise trace
    raise ReplayError(f"No capture has the ID `{id[:200]}`. `clearspan capture` lists them.")


def _trace_or_error(reader: Reader, id: str) -> Document | ReadError:
    """Return a trace, or the error that says there is none. Any other error is raised."""
    try:
        return reader.trace(id)
    except ReadError as error:
        # A state folder may hold captures and no traces at all.
        if not id.strip() or (reader.is_live and error.code not in _NO_TRACE_CODES):
            raise
        return error
