"""Sums up a comparison as the document that `verify --json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..replay.differences import TensorDifference, difference_document, word_difference
from ..tracing.schema import SCHEMA, Document
from .judging import Differences, Judgement, RequestEvidence, gravity_of
from .outcomes import Outcome
from .sides import Side
from .steps import Divergence
from .traits import shared_traits

_MAX_EXAMPLES = 5


def verification_document(
    model: str,
    judgement: Judgement,
    examined: Sequence[Sequence[Divergence]],
    sides: tuple[Side, Side],
    notes: list[str],
) -> Document:
    """`examined` has the divergences of each request whose steps were compared."""
    requests = judgement.requests
    steps = _steps(examined)
    return {
        "schema": SCHEMA,
        "model": model,
        "compared": judgement.compared,
        "different": judgement.different,
        "first_divergence": steps[0] if steps else None,
        "divergences": steps,
        "outputs": _by_output([each.differences] for each in requests),
        "within_tolerance": _by_output(each.changes for each in requests if _is_rounding(each)),
        "noise": _by_output(each.noise for each in requests),
        "within_noise": sum(each.is_excused_by_noise for each in requests),
        "intermittent": sum(each.is_intermittent for each in judgement.differing),
        "shared": shared_traits(requests),
        "errors": _errors(requests),
        "baseline": _side(sides[0], model, [each.baseline for each in requests]),
        "candidate": _side(sides[1], model, [each.candidate for each in requests]),
        "example_ids": _example_ids(judgement.differing),
        "notes": notes,
    }


def new_warnings(baseline: Side, candidate: Side) -> list[Document]:
    """List the warnings that only the candidate has, since they may explain a difference."""

    def cause(finding: Document) -> tuple[str, str | None]:
        return finding["code"], finding["context"].get("model")

    known = set(map(cause, baseline.findings()))
    return [
        {key: finding[key] for key in ("code", "message", "hint")}
        | {"where": finding["context"].get("where")}
        for finding in candidate.findings()
        if finding["severity"] == "warning" and cause(finding) not in known
    ]


def _is_rounding(evidence: RequestEvidence) -> bool:
    return not evidence.differences and not evidence.is_excused_by_noise


def _steps(examined: Sequence[Sequence[Divergence]]) -> list[Document]:
    """List each diverging step once: first the one that is most often a request's earliest."""
    by_model: dict[str, list[Divergence]] = defaultdict(list)
    for divergence in (each for of_request in examined for each in of_request):
        by_model[divergence.model].append(divergence)
    earliest = [of_request[0].model for of_request in examined]
    return [
        {"model": model}
        | _difference(max((each.difference for each in by_model[model]), key=gravity_of))
        | {
            "requests": len(by_model[model]),
            "examined": len(examined),
            "example_ids": _example_ids([each.origin for each in by_model[model]]),
        }
        for model in sorted(by_model, key=earliest.count, reverse=True)
    ]


def _by_output(requests: Iterable[Sequence[Differences]]) -> list[Document]:
    """Give each output's largest difference, and the number of requests that show one."""
    found: dict[str | None, list[TensorDifference]] = defaultdict(list)
    for trials in requests:
        for key in dict.fromkeys(key for trial in trials for key in trial):
            found[key].append(max((trial[key] for trial in trials if key in trial), key=gravity_of))
    return [
        _difference(max(differences, key=gravity_of)) | {"requests": len(differences)}
        for differences in sorted(found.values(), key=len, reverse=True)
    ]


def _difference(difference: TensorDifference) -> Document:
    named = {"tensor": None if difference.kind == "error" else difference.tensor}
    return difference_document(difference) | named | {"summary": word_difference(difference)}


def _errors(requests: Sequence[RequestEvidence]) -> Document:
    endings = [each.differences[None] for each in requests if None in each.differences]
    return {
        "new": sum(not ending.before for ending in endings),
        "fixed": sum(not ending.after for ending in endings),
        "on_both": sum(bool(each.baseline.error and each.candidate.error) for each in requests),
    }


def _side(side: Side, model: str, outcomes: list[Outcome]) -> Document:
    latencies = [outcome.latency_ns for outcome in outcomes if not outcome.error]
    return {
        "name": side.label,
        "server": side.software or None,
        "version": next(reversed(side.versions(model)), None),
        "errors": len(outcomes) - len(latencies),
        **{
            f"p{percent}_ns": int(np.percentile(latencies, percent)) if latencies else None
            for percent in (50, 90, 99)
        },
    }


def _example_ids(requests: Sequence[RequestEvidence]) -> list[str]:
    """List the requests with the largest differences."""
    worst = sorted(requests, key=lambda each: each.gravity, reverse=True)
    return list(dict.fromkeys(each.request.capture.span_id for each in worst))[:_MAX_EXAMPLES]
