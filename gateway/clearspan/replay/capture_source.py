"""Lists and reads captures, from a running server or a state folder."""

import shlex
from pathlib import Path

import msgspec

from clearspan_engines.findings.finding import name_list

from ..readers.base import ReadError
from ..readers.server import ServerReader
from ..storage.blocks import StoreError
from ..storage.captures import MAX_LISTED, Capture, CaptureStore, CaptureSummary, decode_capture
from .errors import ReplayError

CaptureSource = ServerReader | Path  # A path is a state folder.

_SEARCHED_FOR_NAMES = 5000
_HOW_TO_CAPTURE = (
    "Start the server with `--capture all`, or with a share such as `--capture 5%`, and send it "
    "some requests."
)


def list_captures(
    source: CaptureSource, model: str, limit: int, id: str = ""
) -> tuple[list[CaptureSummary], str]:
    """List captures, newest first, and give the server's --capture if that is known."""
    if isinstance(source, Path):
        if not source.is_dir():
            raise ReplayError(f"There is no state folder {shlex.quote(str(source))}.")
        try:
            return CaptureStore(source).summaries(model, limit, id), ""
        except StoreError as error:
            raise ReplayError(f"The captures cannot be read: {error}.") from None
    try:
        listing = source.get("captures", model=model, limit=min(limit, MAX_LISTED), id=id)
    except ReadError as error:
        if error.code:
            raise
        source.get("ports")  # Every release has this route, so it fails for any other server.
        raise ReplayError(
            "This server is of an older release, and cannot list its captures. Give its state "
            "folder with --state-dir."
        ) from None
    return msgspec.convert(listing["captures"], list[CaptureSummary]), listing["mode"]


def read_capture(source: CaptureSource, span_id: str) -> Capture | None:
    """Return a request's capture, or None if there is none. Raises ReplayError or ReadError."""
    try:
        if isinstance(source, Path):
            data = CaptureStore(source).read(span_id)
        else:
            data = source.get_bytes(f"captures/{span_id}")
        return decode_capture(data) if data else None
    except StoreError as error:
        raise ReplayError(f"The capture of {span_id} cannot be read: {error}.") from None
    except ReadError as error:
        if error.code != "unknown_trace":
            raise
        return None


def explain_no_captures(source: CaptureSource, model: str, mode: str) -> str:
    """Say that a model, or any for "", has no captures, which others do, and how to get some."""
    others, _ = list_captures(source, "", _SEARCHED_FOR_NAMES) if model else ([], mode)
    names = sorted({name for each in others for name in (each.model, *each.steps)})
    sentences = [f"No requests{f' to `{model}`' if model else ''} were captured."]
    if names:
        sentences.append(f"These models have captures: {name_list(names)}.")
    if mode in ("", "none", "failures"):
        sentences.append(_HOW_TO_CAPTURE)
    else:
        sentences.append(f"The server has `--capture {mode}`, so send it some requests.")
    return " ".join(sentences)
