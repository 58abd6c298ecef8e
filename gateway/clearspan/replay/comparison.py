"""Compares a replay with its original. The result is what `replay --json` prints."""

from clearspan_engines.protocol.tensors import Tensor

from ..storage.captures import Capture, CapturedCall, checksums_of
from ..tracing.schema import SCHEMA, Document
from .differences import Responses, Tolerance, compare_responses, difference_document
from .lookup import FoundCapture


def compare_outputs(original: CapturedCall, replayed: Responses, tolerance: Tolerance) -> Document:
    """Say which outputs differ, and by how much if the original's values were kept."""
    before, after = original.answers.checksums, checksums_of(replayed)
    differing = [name for name in before | after if before.get(name) != after.get(name)]
    differences = None
    if not differing:
        differences = []
    elif original.responses is not None:
        differences = compare_responses(original.responses, replayed, tolerance)
    return {
        "differing_outputs": differing,
        "within_tolerance": differences is not None
        and not any(each.beyond_tolerance for each in differences),
        "differences": differences and list(map(difference_document, differences)),
        "why_no_differences": original.why_no_outputs() if differences is None else None,
    }


def compare(
    original: FoundCapture,
    replay: Document,
    responses: list[list[Tensor]],
    tolerance: Tolerance,
    notes: list[str],
) -> Document:
    """Compare a captured request with its replay's trace and responses.

    `notes` becomes part of the result, and may be added to.
    """
    capture, trace = original.capture, original.trace
    after = _side(replay, len(responses))
    if trace is None:
        notes.append("the original's trace has aged out, so its findings are not compared")
        before, hashes = _side_from_capture(capture), {}
        same_outcome = before["status"] == after["status"]
        same_outcome &= before["code"] in (None, after["code"])
    else:
        before, hashes = _side(trace, capture.request.answers.count), _by_model(trace, "hash")
        same_outcome = all(before[key] == after[key] for key in ("status", "code", "codes"))
        same_outcome &= _exception(trace) == _exception(replay)
    if any(span["attributes"].get("clearspan.cache") == "hit" for span in replay["spans"]):
        notes.append("the response cache answered in place of a model; --step runs the model")
    outputs = compare_outputs(capture.request, responses, tolerance)
    hashes_now = _by_model(replay, "hash")
    for side in (before, after):
        side["version"] = side["versions"].get(capture.request.model)
    return {
        "schema": SCHEMA,
        "model": capture.request.model,
        "same": same_outcome and not outputs["differing_outputs"],
        "same_outcome": same_outcome,
        **outputs,
        "changed_models": [m for m, hash in hashes.items() if hashes_now.get(m, hash) != hash],
        "original": before,
        "replay": after,
        "notes": notes,
    }


def _side(trace: Document, responses: int) -> Document:
    sizes = (span["attributes"].get("clearspan.batch.size", 0) for span in trace["spans"])
    return {
        **{key: trace[key] for key in ("span_id", "trace_id", "status", "code")},
        "codes": sorted(trace["codes"]),
        "message": trace["findings"][0]["message"] if trace["findings"] else None,
        "responses": responses,
        "batch_size": max(sizes),
        "duration_ns": trace["duration_ns"],
        "versions": _by_model(trace, "version"),
    }


def _side_from_capture(capture: Capture) -> Document:
    return {
        "span_id": capture.span_id,
        "trace_id": capture.trace_id or None,
        "status": capture.outcome,
        "code": capture.request.error or None,
        "codes": sorted({call.error for call in capture.calls() if call.error}),
        "message": None,
        "responses": capture.request.answers.count,
        "batch_size": None,
        "duration_ns": None,
        "versions": {call.model: call.version for call in capture.calls()},
    }


def _exception(trace: Document) -> str | None:
    return trace["findings"][0]["context"].get("exception") if trace["findings"] else None


def _by_model(trace: Document, attribute: str) -> dict[str, str]:
    attributes = (span["attributes"] for span in trace["spans"])
    return {
        each["clearspan.model"]: each[key]
        for each in attributes
        if "clearspan.model" in each and (key := f"clearspan.model.{attribute}") in each
    }
