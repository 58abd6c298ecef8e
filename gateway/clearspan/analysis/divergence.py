"""Finds where two requests differ, for `clearspan diff`.

A different model, version, code or config comes first, wherever it is. The other differences follow
in the order in which data flowed. Last come the `minor` ones, such as a length of 8 against 9,
which any two requests may have. The length of a text also comes last, if it would hide the tensor
that a faulty step took or returned.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..tracing.schema import SCHEMA, Document
from .critical_path import REMOTE, critical_path
from .peers import MIN_EXCESS_NS
from .tree import ODD_SIZE_FACTOR, SpanNode, tree_of

# A stage's time differs if one side is this many times the other, and MIN_EXCESS_NS longer.
_STAGE_TIME_FACTOR = 2
# If one text is over this many times as long as the other, that probably caused any bad output.
_EXTREME_TEXT_FACTOR = 20
_SUMMARY_KEYS = ("span_id", "trace_id", "model", "status", "code", "start_ns", "duration_ns")
_IDENTITY = {"version": "model.version", "hash": "model.hash", "cache": "cache"}
_DEPLOY_ASPECTS = ("version", "hash")
_Place = tuple[str, int | None]  # A place is a model's name and its position in the ensemble.


def diff_document(a: Document, b: Document) -> Document:
    """Compare two trace documents. The result is what `diff --json` prints."""
    roots = tree_of(a), tree_of(b)
    found: dict[tuple[object, ...], Document] = {}
    # Along a stream, only the first difference of each kind is kept.
    for difference in _diff_children(*roots):
        key = (*difference["call_path"], difference["aspect"], difference["subject"])
        found.setdefault(key, difference)
    differences = list(found.values())
    if a["model"] != b["model"] and not any(d["aspect"] == "model" for d in differences):
        differences.insert(0, _difference(roots[1], "model", a["model"], b["model"]))
    if a["code"] != b["code"] and not any(d["aspect"] == "outcome" for d in differences):
        differences.append(_difference(roots[1], "outcome", a["code"] or "ok", b["code"] or "ok"))
    differences += _diff_times(*roots, "")
    # Even the smallest difference may be why one request has a fault that the other has not.
    may_be_noise = not any(d["aspect"] == "outcome" for d in differences)
    for difference in differences:
        difference["minor"] = may_be_noise and _is_small(difference)
    differences = _ranked(differences)
    return {
        "schema": SCHEMA,
        "a": {key: a[key] for key in _SUMMARY_KEYS},
        "b": {key: b[key] for key in _SUMMARY_KEYS},
        "first": next(iter(differences), None),
        "differences": differences,
    }


def _is_small(difference: Document) -> bool:
    """Whether only a size or a count differs, and by less than is worth pointing out."""
    a, b = difference["a"], difference["b"]
    if difference["aspect"] in ("input", "output") and a and b:
        if (a["datatype"], len(a["shape"])) != (b["datatype"], len(b["shape"])):
            return False
        pairs = [(a["bytes"], b["bytes"]), *zip(a["shape"], b["shape"], strict=True)]
    elif difference["aspect"] in ("batch", "responses", "calls"):
        pairs = [(a or 0, b or 0)]
    else:
        return False
    return all(max(pair) <= ODD_SIZE_FACTOR * min(pair) for pair in pairs)


def _ranked(differences: list[Document]) -> list[Document]:
    """Order the differences. Of several changed models, one whose results or time differ leads."""
    effects: Counter[tuple[str, ...]] = Counter()
    faulty = {tuple(d["call_path"]) for d in differences if d["aspect"] == "outcome"}
    for difference in differences:
        if difference["aspect"] == "time":
            effects[tuple(difference["call_path"])] += abs(difference["a"] - difference["b"])

    faulty_aspects = {
        d["aspect"]
        for d in differences
        if tuple(d["call_path"]) in faulty and not _is_text_length(d)
    }

    def rank(difference: Document) -> tuple[int, ...]:
        path = tuple(difference["call_path"])
        if difference["aspect"] in _DEPLOY_ASPECTS:
            return 1, path not in faulty, -effects[path]
        if _hides_the_fault(difference, faulty, faulty_aspects):
            return (3,)
        return (0 if difference["aspect"] == "model" else 3 if difference["minor"] else 2,)

    return sorted(differences, key=rank)


def _hides_the_fault(
    difference: Document, faulty: set[tuple[str, ...]], faulty_aspects: set[str]
) -> bool:
    """Whether this is a text's length, and says less than a faulty step's differing tensor.

    `faulty` has the call paths of the steps whose outcomes differ. `faulty_aspects` has what else
    differs in those steps, such as "input" or "output".
    """
    if not _is_text_length(difference):
        return False
    # A faulty step's own text may be the cause, so that step's other inputs do not outrank it.
    if "input" in faulty_aspects and tuple(difference["call_path"]) not in faulty:
        return True
    shorter, longer = sorted((difference["a"]["bytes"], difference["b"]["bytes"]))
    return "output" in faulty_aspects and longer <= _EXTREME_TEXT_FACTOR * shorter


def _is_text_length(difference: Document) -> bool:
    a, b = difference["a"], difference["b"]
    return (
        difference["aspect"] in ("input", "output")
        and bool(a and b)
        and (a["datatype"], b["datatype"], a["shape"]) == ("BYTES", "BYTES", b["shape"])
    )


def _difference(step: SpanNode, aspect: str, a: object, b: object, subject: str = "") -> Document:
    return {"call_path": step.call_path(), "aspect": aspect, "subject": subject, "a": a, "b": b}


def _diff_step(a: SpanNode, b: SpanNode) -> Iterator[Document]:
    """Compare two calls: their code and inputs, then the steps below, then their results."""
    if a.name != b.name:
        yield _difference(b, "model", a.name, b.name)
    for aspect, attribute in _IDENTITY.items():
        if a.get(attribute) != b.get(attribute):
            yield _difference(b, aspect, a.get(attribute), b.get(attribute))
    has_remote_spans = bool(_child_steps(a) and _child_steps(b))
    if not has_remote_spans:
        yield from _diff_remote_builds(a, b)
    yield from _diff_tensors(b, "input", a.get("inputs", []), b.get("inputs", []))
    one, other = a.stage("execute"), b.stage("execute")
    if one and other and one.get("batch.size") != other.get("batch.size"):
        yield _difference(b, "batch", one.get("batch.size"), other.get("batch.size"), "size")
    # If only one has the remote server's spans, that is a difference in what was stored.
    is_lopsided = a.is_remote and b.is_remote and bool(_child_steps(a)) != bool(_child_steps(b))
    if is_lopsided:
        yield from _diff_results(a, b)
        if _differ_in_time(a.duration_ns, b.duration_ns):
            yield _difference(b, "time", a.duration_ns, b.duration_ns, REMOTE)
        return
    yield from _diff_children(a, b)
    # An ensemble's results are its steps', which have been compared.
    if a.stage("queue") or b.stage("queue") or not (_child_steps(a) or _child_steps(b)):
        yield from _diff_results(a, b)
        yield from _diff_times(a, b, b.name)


def _diff_remote_builds(a: SpanNode, b: SpanNode) -> Iterator[Document]:
    """Compare the versions and hashes that another server reported for the models that it ran."""
    ours, theirs = ({m["model"]: m for m in step.get("served_by", ())} for step in (a, b))
    for model in filter(ours.__contains__, theirs):
        for aspect in _DEPLOY_ASPECTS:
            if ours[model][aspect] != theirs[model][aspect]:
                yield _difference(b, aspect, ours[model][aspect], theirs[model][aspect], model)


def _diff_results(a: SpanNode, b: SpanNode) -> Iterator[Document]:
    ours, theirs = (
        {e["attributes"]["index"]: e["attributes"]["outputs"] for e in step.events("response")}
        for step in (a, b)
    )
    counts = [step.get("responses.count", 0) for step in (a, b)]
    for index, outputs in ours.items():
        if index in theirs and index < min(counts):
            yield from _diff_tensors(b, "output", outputs, theirs[index])
    outcomes = [_outcome(step) for step in (a, b)]
    if counts[0] != counts[1] and (max(counts) > 1 or outcomes[0] == outcomes[1]):
        yield _difference(b, "responses", counts[0], counts[1])
    if outcomes[0] != outcomes[1]:
        yield _difference(b, "outcome", outcomes[0], outcomes[1])


def _outcome(step: SpanNode) -> str:
    codes = sorted({event["attributes"]["code"] for event in step.events("finding")})
    return step.error or ("running" if step.is_running else ", ".join(codes) or "ok")


def _diff_tensors(
    step: SpanNode, aspect: str, a: list[Document], b: list[Document]
) -> Iterator[Document]:
    ours, theirs = ({tensor["name"]: tensor for tensor in side} for side in (a, b))
    for name in ours | theirs:
        one, other = ours.get(name), theirs.get(name)
        if not (one and other and _are_alike(one, other)):
            yield _difference(step, aspect, one, other, name)


def _are_alike(a: Document, b: Document) -> bool:
    if (a["datatype"], a["shape"]) != (b["datatype"], b["shape"]):
        return False
    small, large = sorted((a["bytes"], b["bytes"]))
    # No two texts are the same length, so only a wide gap says anything.
    return bool(large <= small * (ODD_SIZE_FACTOR if a["datatype"] == "BYTES" else 1))


def _diff_times(a: SpanNode, b: SpanNode, model: str) -> Iterator[Document]:
    if a.span["status"] != b.span["status"] and "error" in (a.span["status"], b.span["status"]):
        # The one that failed may only have stopped early, which is no news.
        failed, other = (a, b) if a.span["status"] == "error" else (b, a)
        if failed.duration_ns < other.duration_ns:
            return
    ours, theirs = (
        {part.stage: part.ns for part in critical_path(node) if part.model == name}
        for node, name in ((a, model and a.name), (b, model))
    )
    times = {stage: (ours.get(stage, 0), theirs.get(stage, 0)) for stage in ours | theirs}
    # The largest change comes first, or a few milliseconds in an early stage would hide it.
    for stage in sorted(times, key=lambda stage: min(times[stage]) - max(times[stage])):
        if _differ_in_time(*times[stage]):
            yield _difference(b, "time", *times[stage], stage)


def _differ_in_time(*times_ns: int) -> bool:
    return max(times_ns) > max(_STAGE_TIME_FACTOR * min(times_ns), min(times_ns) + MIN_EXCESS_NS)


def _child_steps(node: SpanNode) -> list[SpanNode]:
    """List the steps directly below a span, through whatever other spans lie between."""
    return [
        step
        for child in node.children
        for step in ([child] if child.kind == "model" else _child_steps(child))
    ]


def _diff_children(a: SpanNode, b: SpanNode) -> Iterator[Document]:
    if a.kind == "request" and len(_child_steps(a)) == len(_child_steps(b)) == 1:
        yield from _diff_step(*_child_steps(a), *_child_steps(b))
        return
    ours, theirs = _steps_by_place(a), _steps_by_place(b)
    # The longer of the two has the order of the steps that the other never reached.
    for key in ours | theirs if len(ours) > len(theirs) else theirs | ours:
        for pair in _paired(ours.get(key, []), theirs.get(key, [])):
            yield from _diff_step(*pair)
        a_calls = len(ours.get(key, ())) + _folded_count(a, key)
        b_calls = len(theirs.get(key, ())) + _folded_count(b, key)
        if a_calls != b_calls:
            step = (theirs.get(key) or ours[key])[0]
            sides = _branch(a, key, a_calls), _branch(b, key, b_calls)
            if all(sides) and sides[0] != sides[1]:
                yield _difference(step, "branch", *sides)
            else:
                yield _difference(step, "calls", a_calls, b_calls)


def _branch(node: SpanNode, key: _Place, calls: int) -> str:
    """Say whether an ensemble's step ran or was skipped, or return "" if it was never reached."""
    if calls:
        return "ran"
    for skip in node.get("skipped", ()):
        if (skip["model"], skip["position"]) == key:
            is_own = skip["reason"] == "condition"
            why = f"only if {skip['condition']}" if is_own else f"{skip['tensor']} unset"
            return f"skipped ({why})"
    return ""


def _steps_by_place(node: SpanNode) -> dict[_Place, list[SpanNode]]:
    series = defaultdict(list)
    for step in _child_steps(node):
        series[step.name, step.get("step.position")].append(step)
    return dict(series)


def _folded_count(node: SpanNode, key: _Place) -> int:
    model, position = key
    place = (model, -1 if position is None else position)
    return sum(f["count"] for f in node.get("folded", ()) if (f["model"], f["position"]) == place)


def _paired(a: list[SpanNode], b: list[SpanNode]) -> Iterator[tuple[SpanNode, SpanNode]]:
    """Pair the calls of one step by the response that each descends from, and then by order."""

    def keyed(steps: list[SpanNode]) -> dict[object, SpanNode]:
        turns: Counter[tuple[int, ...]] = Counter()
        found: dict[object, SpanNode] = {}
        for step in steps:
            lineage = tuple(step.get("lineage", ()))
            found[lineage, turns[lineage]] = step
            turns[lineage] += 1
        return found

    ours, theirs = keyed(a), keyed(b)
    return ((step, theirs[key]) for key, step in ours.items() if key in theirs)
