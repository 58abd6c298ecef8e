"""Finds where two requests part ways, in the order in which their data flowed."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..tracing.schema import SCHEMA, Document
from .critical_path import critical_path
from .tree import Node, tree_of
from .verdict import MIN_EXCESS_NS, ODD_SIZE_FACTOR, SLOW_FACTOR

_SUMMARY_KEYS = ("span_id", "trace_id", "model", "status", "code", "start_ns", "duration_ns")
_IDENTITY = {"version": "model.version", "hash": "model.hash", "cache": "cache"}
_Series = tuple[str, int | None]  # a model, and its position in the ensemble


def diff_document(a: Document, b: Document) -> Document:
    roots = tree_of(a), tree_of(b)
    found: dict[tuple[object, ...], Document] = {}
    for difference in _below(*roots):  # along a stream, only the first of each kind
        key = (*difference["call_path"], difference["aspect"], difference["subject"])
        found.setdefault(key, difference)
    differences = list(found.values())
    if a["model"] != b["model"] and not any(d["aspect"] == "model" for d in differences):
        differences.insert(0, _difference(roots[1], "model", a["model"], b["model"]))
    if a["code"] != b["code"] and not any(d["aspect"] == "outcome" for d in differences):
        differences.append(_difference(roots[1], "outcome", a["code"] or "ok", b["code"] or "ok"))
    differences += _times(*roots, "")
    return {
        "schema": SCHEMA,
        "a": {key: a[key] for key in _SUMMARY_KEYS},
        "b": {key: b[key] for key in _SUMMARY_KEYS},
        "first": next(iter(differences), None),
        "differences": differences,
    }


def _difference(step: Node, aspect: str, a: object, b: object, subject: str = "") -> Document:
    return {"call_path": step.call_path(), "aspect": aspect, "subject": subject, "a": a, "b": b}


def _step(a: Node, b: Node) -> Iterator[Document]:
    """What it was and what it was given, then the steps below it, then what came of it."""
    if a.name != b.name:
        yield _difference(b, "model", a.name, b.name)
    for aspect, attribute in _IDENTITY.items():
        if a.get(attribute) != b.get(attribute):
            yield _difference(b, aspect, a.get(attribute), b.get(attribute))
    yield from _tensors(b, "input", a.get("inputs", []), b.get("inputs", []))
    one, other = a.stage("execute"), b.stage("execute")
    if one and other and one.get("batch.size") != other.get("batch.size"):
        yield _difference(b, "batch", one.get("batch.size"), other.get("batch.size"), "size")
    yield from _below(a, b)
    # An ensemble's results are its steps', which have been compared.
    if a.stage("queue") or b.stage("queue") or not (_calls(a) or _calls(b)):
        yield from _results(a, b)
        yield from _times(a, b, b.name)


def _results(a: Node, b: Node) -> Iterator[Document]:
    ours, theirs = (
        {e["attributes"]["index"]: e["attributes"]["outputs"] for e in step.events("response")}
        for step in (a, b)
    )
    counts = [step.get("responses.count", 0) for step in (a, b)]
    for index, outputs in ours.items():
        if index in theirs and index < min(counts):
            yield from _tensors(b, "output", outputs, theirs[index])
    outcomes = [_outcome(step) for step in (a, b)]
    if counts[0] != counts[1] and (max(counts) > 1 or outcomes[0] == outcomes[1]):
        yield _difference(b, "responses", counts[0], counts[1])
    if outcomes[0] != outcomes[1]:
        yield _difference(b, "outcome", outcomes[0], outcomes[1])


def _outcome(step: Node) -> str:
    codes = sorted({event["attributes"]["code"] for event in step.events("finding")})
    return step.error or ("running" if step.is_running else ", ".join(codes) or "ok")


def _tensors(step: Node, aspect: str, a: list[Document], b: list[Document]) -> Iterator[Document]:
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


def _times(a: Node, b: Node, model: str) -> Iterator[Document]:
    if a.span["status"] != b.span["status"] and "error" in (a.span["status"], b.span["status"]):
        # The one that failed may only have stopped early, which is no news.
        failed, other = (a, b) if a.span["status"] == "error" else (b, a)
        if failed.duration_ns < other.duration_ns:
            return
    ours, theirs = (
        {part.stage: part.ns for part in critical_path(node) if part.model == name}
        for node, name in ((a, model and a.name), (b, model))
    )
    for stage in ours | theirs:
        times = ours.get(stage, 0), theirs.get(stage, 0)
        if max(times) > max(SLOW_FACTOR * min(times), min(times) + MIN_EXCESS_NS):
            yield _difference(b, "time", *times, stage)


def _calls(node: Node) -> list[Node]:
    """The steps directly below a span, through whatever other spans lie between."""
    return [
        step
        for child in node.children
        for step in ([child] if child.kind == "model" else _calls(child))
    ]


def _below(a: Node, b: Node) -> Iterator[Document]:
    if a.kind == "request" and len(_calls(a)) == len(_calls(b)) == 1:
        yield from _step(*_calls(a), *_calls(b))
        return
    ours, theirs = _series(a), _series(b)
    # The longer of the two has the order of the steps that the other never reached.
    for key in ours | theirs if len(ours) > len(theirs) else theirs | ours:
        for pair in _paired(ours.get(key, []), theirs.get(key, [])):
            yield from _step(*pair)
        counts = [len(side.get(key, ())) + _folded(n, key) for n, side in ((a, ours), (b, theirs))]
        if counts[0] != counts[1]:
            yield _difference((theirs.get(key) or ours[key])[0], "calls", counts[0], counts[1])


def _series(node: Node) -> dict[_Series, list[Node]]:
    series = defaultdict(list)
    for step in _calls(node):
        series[step.name, step.get("step.position")].append(step)
    return dict(series)


def _folded(node: Node, key: _Series) -> int:
    model, position = key
    place = (model, -1 if position is None else position)
    return sum(f["count"] for f in node.get("folded", ()) if (f["model"], f["position"]) == place)


def _paired(a: list[Node], b: list[Node]) -> Iterator[tuple[Node, Node]]:
    """By the response that each descends from, and then by turn."""

    def keyed(steps: list[Node]) -> dict[object, Node]:
        turns: Counter[tuple[int, ...]] = Counter()
        found: dict[object, Node] = {}
        for step in steps:
            lineage = tuple(step.get("lineage", ()))
            found[lineage, turns[lineage]] = step
            turns[lineage] += 1
        return found

    ours, theirs = keyed(a), keyed(b)
    return ((step, theirs[key]) for key, step in ours.items() if key in theirs)
