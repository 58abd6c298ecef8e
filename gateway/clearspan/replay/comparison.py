"""Compares a replay with its original. The result is what `replay --json` prints."""

from ..storage.captures import Answers
from ..tracing.schema import SCHEMA, Document


def differing_outputs(before: Answers, after: Answers) -> list[str]:
    """List the outputs whose checksums differ between two runs."""
    names = before.checksums | after.checksums
    return [name for name in names if before.checksums.get(name) != after.checksums.get(name)]


def compare(
    original: Document, before: Answers, replay: Document, after: Answers, notes: list[str]
) -> Document:
    """Compare two trace documents, each given with a summary of its responses.

    `notes` becomes part of the result, and may be added to.
    """
    sides = _side(original, before), _side(replay, after)
    same_outcome = all(sides[0][key] == sides[1][key] for key in ("status", "code", "codes"))
    same_outcome &= _exception(original) == _exception(replay)
    differing = differing_outputs(before, after)
    if any(span["attributes"].get("clearspan.cache") == "hit" for span in replay["spans"]):
        notes.append("the response cache answered in place of a model; --step runs the model")
    hashes = _hashes(original), _hashes(replay)
    return {
        "schema": SCHEMA,
        "same": same_outcome and not differing,
        "same_outcome": same_outcome,
        "differing_outputs": differing,
        "changed_models": [m for m, hash in hashes[0].items() if hashes[1].get(m, hash) != hash],
        "original": sides[0],
        "replay": sides[1],
        "notes": notes,
    }


def _side(trace: Document, answers: Answers) -> Document:
    sizes = (span["attributes"].get("clearspan.batch.size", 0) for span in trace["spans"])
    return {
        **{key: trace[key] for key in ("span_id", "trace_id", "status", "code")},
        "codes": sorted(trace["codes"]),
        "message": trace["findings"][0]["message"] if trace["findings"] else None,
        "responses": answers.count,
        "batch_size": max(sizes),
        "duration_ns": trace["duration_ns"],
    }


def _exception(trace: Document) -> str | None:
    return trace["findings"][0]["context"].get("exception") if trace["findings"] else None


def _hashes(trace: Document) -> dict[str, str]:
    attributes = (span["attributes"] for span in trace["spans"])
    return {
        each["clearspan.model"]: each.get("clearspan.model.hash", "")
        for each in attributes
        if "clearspan.model" in each
    }
