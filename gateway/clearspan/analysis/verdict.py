"""Decides why a request failed or was slow. The result is what `why --json` prints.

The `cause` is the finding that ended the request, or else its first fault. The `bottleneck` is the
longest stage of its critical path or, if the request was slow, the stage most above its usual time.
Its `reason` says what lies behind that stage (reasons.py). A request to a language model is
compared with what its own tokens usually take (token_verdict.py).

Here, slow means slower than the baseline. The trace store and the OTLP exporter must decide as each
request ends, so they look for a latency spike instead (tracing/durations.py).
"""

import math
from collections import Counter
from statistics import median_low

from ..tracing.schema import SCHEMA, Document
from .critical_path import COLD_START, critical_path, is_execution
from .peers import MIN_EXCESS_NS, MIN_SAMPLE
from .profile import profile_summary
from .reasons import reason_for
from .token_causes import token_causes
from .token_verdict import main_token_step, scale_to_tokens, tokens_document, usual_for
from .tree import ODD_SIZE_FACTOR, SpanNode, input_bytes, tree_of

# A request must exceed its baseline by this and by MIN_EXCESS_NS, or noise would be blamed.
BASELINE_FACTOR = 2
_SMALL_SAMPLE_FACTOR = 10
# A cause in an engine is named if it cost this share of a request, or of what a slow one lost.
_MIN_CAUSE_SHARE = 1 / 5
_MIN_CAUSE_SHARE_OF_LOSS = 1 / 4
_VERDICTS = {"error": "failed", "cancelled": "cancelled", "running": "running"}
_USUAL_KEYS = ("requests", "median_ns", "p90_ns", "source", "like_size", "any_size")
_SUMMARY_KEYS = ("span_id", "trace_id", "request_id", "model", "status", "start_ns", "duration_ns")


def verdict_document(trace: Document, baseline: Document | None = None) -> Document:
    """Explain a trace document. Without a baseline, no request is called slow."""
    root = tree_of(trace)
    # The request may be the remote part of another, whose time is not the one in question.
    request = next((node for node in root.walk() if node.span["span_id"] == trace["span_id"]), root)
    usual = baseline and baseline["usual"]
    path = _compared_path(request, usual)
    expected = usual and scale_to_tokens(request, path, usual)
    slow = bool(expected and _is_slower_than_baseline(request.duration_ns, expected))
    faults = [finding for finding in trace["findings"] if finding["severity"] != "info"]
    cause = trace["findings"][0] if trace["code"] else next(iter(faults), None)
    bottleneck = max(
        path, key=lambda part: part["ns"] - ((slow and part["usual_ns"]) or 0), default=None
    )
    slowest = _step_of(root, bottleneck)
    step = blamed_step(root, cause) if cause else None
    if bottleneck and not trace["code"]:
        step = slowest
    tokens = None
    if llm := main_token_step(request, path, slowest):
        lost_ns = request.duration_ns - expected["median_ns"] if expected and slow else math.inf
        tokens = _tokens(llm, baseline, request.duration_ns, lost_ns)
    otherwise = "flagged" if faults else "slow" if slow else "ok"
    verdict = {
        "schema": SCHEMA,
        **{key: trace[key] for key in _SUMMARY_KEYS},
        "more_matches": trace["more_matches"],
        "verdict": _VERDICTS.get(trace["status"], otherwise),
        "slow": slow,
        "large": bool(usual and _is_large(request, usual, tokens)),
        "expected_ns": expected and expected["median_ns"],
        "tokens": tokens,
        "cold_start": _cold_start(request),
        "cause": cause,
        "findings": trace["findings"],
        # A server of an earlier release sends only some of these.
        "usual": usual and {key: usual.get(key) for key in _USUAL_KEYS},
        "change": baseline and baseline.get("change"),
        "critical_path": path,
        "bottleneck": bottleneck,
        "step": step and _step_document(step, trace, baseline),
        "bottleneck_step": slowest and _step_document(slowest, trace, baseline),
        "profile": _execution_profile(root, path, bottleneck),
        "inputs": next((node.get("inputs", []) for node in request.steps()), []),
        "skipped": _skipped_steps(request),
    }
    held_by = _neighbours_of(slowest, baseline).get("held_by") if slowest else None
    return verdict | {"reason": reason_for(verdict, request, slowest, held_by)}


def _skipped_steps(request: SpanNode) -> list[Document]:
    """List the steps that ensembles skipped. The calls of one nested ensemble are added up."""
    found: dict[tuple[object, ...], Document] = {}
    for step in request.steps():
        for skip in step.get("skipped", ()):
            path = step.call_path()
            key = (*path, skip["position"], skip["reason"], skip["tensor"])
            total = found.setdefault(key, skip | {"call_path": path, "count": 0})
            total["count"] += skip["count"]
    return list(found.values())


def blamed_step(root: SpanNode, finding: Document) -> SpanNode | None:
    """Find the step that a finding is about. Ensembles share a step's error, so look deepest."""
    steps = root.steps()
    reporting = [
        step
        for step in steps
        if step.error == finding["code"]
        or any(event["attributes"]["code"] == finding["code"] for event in step.events("finding"))
    ]
    model = finding["context"].get("model")
    named = [step for step in reporting if step.name == model]
    # The producer of a bad tensor has often ended well, and it is its consumer that reports.
    producers = [step for step in steps if step.name == model]
    if consumer := max(reporting, key=lambda step: step.depth, default=None):
        producers = [step for step in producers if _may_feed(step, consumer)] or producers
    return max(named or producers[-1:] or reporting, key=lambda step: step.depth, default=None)


def _may_feed(producer: SpanNode, consumer: SpanNode) -> bool:
    """Whether one call's output could have reached another call.

    Below a stream, a step runs once for each response, and feeds only that response's calls.
    """
    made, taken = (
        [index for node in reversed(list(step.ancestry())) for index in node.get("lineage", ())]
        for step in (producer, consumer)
    )
    return producer.start_ns <= consumer.start_ns and made == taken[: len(made)]


def _is_slower_than_baseline(took_ns: int, usual: Document) -> bool:
    """Whether a time is above the usual 90th percentile, and far above the usual median."""
    factor = BASELINE_FACTOR if usual["requests"] >= MIN_SAMPLE else _SMALL_SAMPLE_FACTOR
    return bool(
        took_ns > max(factor * usual["median_ns"], usual["p90_ns"])
        and took_ns - usual["median_ns"] > MIN_EXCESS_NS
    )


def _tokens(step: SpanNode, baseline: Document | None, took_ns: int, lost_ns: float) -> Document:
    """Describe a language model's step, with the causes that matter to the whole request."""
    usual, neighbours = baseline and baseline["usual"], _neighbours_of(step, baseline)
    share_ns = min(_MIN_CAUSE_SHARE * took_ns, _MIN_CAUSE_SHARE_OF_LOSS * lost_ns)
    causes = token_causes(step, usual_for(step, usual), neighbours, max(MIN_EXCESS_NS, share_ns))
    return tokens_document(step, usual, neighbours) | {"causes": causes}


def _is_large(request: SpanNode, usual: Document, tokens: Document | None) -> bool:
    """Whether a request has far more input or responses than most, and took far longer."""
    most, step = usual.get("any_size"), request.stage("model")
    if not (most and step):
        return False
    long_ns = max(BASELINE_FACTOR * most["median_ns"], most["median_ns"] + MIN_EXCESS_NS)
    if tokens and tokens["usual"]:
        work_ns = (tokens["prefill_ns"] or 0) + (tokens["decode_ns"] or 0)
        is_long = tokens["long_input"] or tokens["long_output"]
        return bool(is_long and request.duration_ns > long_ns and work_ns > most["median_ns"])
    has_more = input_bytes(step.get("inputs", ())) > ODD_SIZE_FACTOR * input_bytes(most["inputs"])
    made_more = 0 < ODD_SIZE_FACTOR * most["responses"] < step.get("responses.count", 0)
    # If requests of its own size are about as quick as the rest, then size explains nothing.
    took_ns = usual["median_ns"] if usual["like_size"] and has_more else request.duration_ns
    return bool((has_more or made_more) and took_ns > long_ns)


def _cold_start(request: SpanNode) -> Document | None:
    """Describe the request's longest wait for a model that was loading on demand."""
    waits = (node for node in request.walk() if node.kind == COLD_START)
    if (wait := max(waits, key=lambda node: node.duration_ns, default=None)) is None:
        return None
    facts = {key: wait.get(f"cold_start.{key}") for key in ("model", "reason", "load_span_id")}
    return facts | {"ns": wait.duration_ns}


def _step_of(root: SpanNode, part: Document | None) -> SpanNode | None:
    return next((s for s in root.steps() if part and s.span["span_id"] == part["span_id"]), None)


def _execution_profile(
    root: SpanNode, path: list[Document], bottleneck: Document | None
) -> Document | None:
    """Return the profile of the bottleneck, or else of the longest stage, if that ran a model."""
    for part in filter(None, (bottleneck, max(path, key=lambda part: part["ns"], default=None))):
        step = _step_of(root, part)
        if step and is_execution(part["stage"]) and (profile := profile_summary(step)):
            return profile
    return None


def _compared_path(root: SpanNode, usual: Document | None) -> list[Document]:
    """Return the critical path, with the usual time beside each stage's."""
    usual_ns = {(s["model"], s["stage"]): s["ns"] for s in usual["stages"]} if usual else {}
    known_models = {model for model, _ in usual_ns}
    # The history has only a few stages, so one that it lacks is unknown, and not zero.
    absent_ns = None if usual and usual.get("source") == "history" else 0
    path = []
    for part in critical_path(root):
        above = part.node.ancestry() if part.model else ()
        step = next((node for node in above if node.kind == "model"), root)
        known = part.model in known_models
        path.append(
            {
                "model": part.model or None,
                "stage": part.stage,
                "ns": part.ns,
                "usual_ns": usual_ns.get((part.model, part.stage), absent_ns) if known else None,
                "span_id": step.span["span_id"],
            }
        )
    return path


def _neighbours_of(step: SpanNode, baseline: Document | None) -> Document:
    steps = baseline["steps"] if baseline else []
    return next((entry for entry in steps if entry["span_id"] == step.span["span_id"]), {})


def _step_document(step: SpanNode, trace: Document, baseline: Document | None) -> Document:
    neighbours = _neighbours_of(step, baseline)
    models = baseline["usual"]["models"] if baseline and baseline["usual"] else []
    usual = next((model for model in models if model["model"] == step.name), None)
    inputs = step.get("inputs", [])
    execute = step.stage("execute")
    batch = None
    if execute is not None:
        mates = neighbours.get("mates", [])
        own = {"span_id": trace["span_id"], "request_id": trace["request_id"], "inputs": inputs}
        members = [own | {"code": step.error or None}, *mates]
        batch = {key: execute.get(f"batch.{key}") for key in ("id", "size", "rows", "reason")}
        batch |= {"mates": mates, "own_mates": neighbours.get("own_mates", 0)}
        batch["padding_share"] = execute.get("batch.padding_share")
        batch["padded_inputs"] = execute.get("execute.padded_inputs", [])
        batch["suspect"] = _outlier(members, usual) if step.error else _oversized(members)
    return {
        "span_id": step.span["span_id"],
        "model": step.name,
        "call_path": step.call_path(),
        "version": step.get("model.version"),
        "hash": step.get("model.hash"),
        "instance": step.get("model.instance"),
        "code": step.error or None,
        "inputs": inputs,
        "responses": step.get("responses.count", 0),
        "usual": usual,
        "batch": batch,
        "profile": profile_summary(step),
        "ahead": neighbours.get("ahead", []),
        "ahead_count": neighbours.get("ahead_count", 0),
        "remote_span_id": None if execute and execute.stage("request") else _remote_span_id(step),
    }


def _remote_span_id(step: SpanNode) -> str | None:
    return next((event["attributes"]["span_id"] for event in reversed(step.events("remote"))), None)


def _oversized(members: list[Document]) -> Document | None:
    """Return the batch member with far more input than this request, which is `members[0]`.

    That is the request itself if it dwarfs the rest, and None if no member stands out.
    """
    sizes = [input_bytes(member["inputs"]) for member in members]
    largest = sizes.index(max(sizes))
    others = sizes[1:] if largest == 0 else sizes[:1]
    return members[largest] if others and sizes[largest] > ODD_SIZE_FACTOR * max(others) else None


def _outlier(members: list[Document], usual: Document | None) -> Document | None:
    """Return the only batch member whose input is unlike the others', in shape or far in size."""
    # Of two members, only the usual input tells which is the odd one.
    peers = members + ([usual] if usual else [])
    if len(members) < 2 or len(peers) < 3:
        return _oversized(members)
    layouts = [
        frozenset((tensor["name"], *tensor["shape"]) for tensor in peer["inputs"]) for peer in peers
    ]
    counts = Counter(layouts)
    alone = [member for member, key in zip(members, layouts, strict=False) if counts[key] == 1]
    if len(counts) == 2 and len(alone) == 1:
        return alone[0]
    middle = median_low(input_bytes(peer["inputs"]) for peer in peers)
    distances = [abs(math.log((input_bytes(m["inputs"]) + 1) / (middle + 1))) for m in members]
    second, furthest = sorted(distances)[-2:]
    stands_out = furthest - second > math.log(ODD_SIZE_FACTOR)
    return members[distances.index(furthest)] if stands_out else None
