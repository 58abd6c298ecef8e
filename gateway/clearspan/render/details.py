"""Lists what a span did, in labelled lines: tensors, waits, responses, profile, futures, logs."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from .. import wording
from ..analysis.profile import profile_summary
from ..analysis.tree import SpanNode
from ..tracing.schema import Document
from ..tracing.waits import QUEUE_WAITS
from .profile_wording import line_behaviour, percent, sample_extent
from .skip_wording import skip_line

T = TypeVar("T")
_KEPT_AT_EACH_END = 3
_REPEATS_AT_EACH_END = 1
_PROFILE_LINES = 3
_KNOWN_EVENTS = ("response", "future", "log", "finding", "profile")
_TONES = {"failed": "error", "leaked": "error", "error": "error", "warning": "warning"}


class Detail(NamedTuple):
    """One labelled line under a span's row."""

    label: str
    text: str
    tone: str = ""  # This is "error", "warning" or "faint", or empty for plain text.


def abridged(items: Sequence[T], is_odd: Callable[[T], bool], ends: int) -> Iterator[T | int]:
    """Yield `ends` items from each end and the odd ones, with a count for each run left out."""
    skipped = 0
    for position, item in enumerate(items):
        inner = ends <= position < len(items) - ends and len(items) > 2 * ends + 1
        if inner and not is_odd(item):
            skipped += 1
            continue
        if skipped:
            yield skipped
        skipped = 0
        yield item


def notable_rows(rows: Sequence[SpanNode]) -> set[SpanNode]:
    """Of each series of repeats, keep the first, the last, the slowest and any with a fault."""
    series: dict[tuple[str, int | None], list[SpanNode]] = defaultdict(list)
    for row in rows:
        series[row.name, row.get("step.position")].append(row)
    kept: set[SpanNode] = set()
    for repeats in series.values():
        kept.add(max(repeats, key=lambda row: row.duration_ns))
        picked = abridged(repeats, _has_trouble, _REPEATS_AT_EACH_END)
        kept.update(row for row in picked if isinstance(row, SpanNode))
    return kept


def _has_trouble(node: SpanNode) -> bool:
    """Whether a span is worth a row. One that was cancelled because another failed is not."""
    return any(below.events("finding") or below.is_running for below in node.walk()) or (
        node.kind == "inner" and bool(node.error)
    )


def details_of(node: SpanNode, origin_ns: int, *, everything: bool) -> list[Detail]:
    """List a span's details, with times counted from `origin_ns`."""
    ends = len(node.span["events"]) if everything else _KEPT_AT_EACH_END
    details = list(_step(node, origin_ns, ends) if node.kind == "model" else _attributes(node))
    details += _profile(node, everything)
    details += _futures(node, ends)
    details += _logs(node, origin_ns, ends)
    details += _other_events(node, origin_ns, ends)
    for event in node.events("finding"):
        severity, code = event["attributes"]["severity"], event["attributes"]["code"]
        text = f"{_time_offset(event, origin_ns)} {code}"
        details.append(Detail(severity, text, _TONES.get(severity, "")))
    if dropped := node.get("events.dropped"):
        details.append(Detail("", f"{wording.counted(dropped, 'event')} not kept", "faint"))
    return details


def _step(step: SpanNode, origin_ns: int, ends: int) -> Iterator[Detail]:
    if where := step.get("origin.where"):
        shared = ", for a whole batch" if step.get("origin.shared") else ""
        yield Detail("called", f"at {where}{shared}")
    if condition := step.get("step.condition"):
        yield Detail("only if", condition)
    for tensor in step.get("inputs", ()):
        producer = f" from {tensor['producer']}" if tensor.get("producer") else ""
        yield Detail("in", wording.tensor(tensor) + producer)
    if cache := step.get("cache"):
        yield Detail("cache", cache)
    if stages := list(_stages(step)):
        yield Detail("time", " · ".join(stages))
    if step.get("tokens.input") is not None:
        yield Detail("tokens", " · ".join(_tokens(step)))
    if step.get("responses.count", 0) > 1:
        yield from _stream(step, origin_ns, ends)
    else:
        yield from (Detail("out", wording.tensor(tensor)) for tensor in step.get("outputs", ()))
    yield from (Detail("skipped", skip_line(skip)) for skip in step.get("skipped", ()))
    for fold in step.get("folded", ()):
        failed = f", {fold['failed']:,} failed" if fold["failed"] else ""
        mean, longest = fold["total_ns"] / fold["count"], fold["longest_ns"]
        yield Detail(
            "folded",
            f"{wording.counted(fold['count'], 'more call')} of {fold['model']}{failed}: "
            f"mean {wording.duration(mean)}, longest {wording.duration(longest)}",
        )


def _stages(step: SpanNode) -> Iterator[str]:
    if queue := step.stage("queue"):
        waits = ", ".join(
            f"{wording.duration(ns)} {reason.replace('_', ' ')}"
            for reason in (*QUEUE_WAITS, "batching", "model_queue")
            if (ns := queue.get(f"queue.{reason}_ns"))
        )
        yield f"queue {wording.duration(queue.duration_ns)}" + (f" ({waits})" if waits else "")
    if execute := step.stage("execute"):
        instance = f" on {name}" if (name := step.get("model.instance")) else ""
        yield f"execute {wording.duration(execute.duration_ns)}{instance}"
        if (size := execute.get("batch.size", 1)) > 1:
            yield f"batch of {size} ({execute.get('batch.reason', '').replace('_', ' ')})"
        if share := execute.get("batch.padding_share"):
            yield f"{wording.percent(share)} padding"
    if paused_ns := step.get("responses.paused_ns"):
        yield f"slow reader {wording.duration(paused_ns)}"
    if execute and not step.is_running:
        yield f"return {wording.duration(max(0, step.end_ns - execute.end_ns))}"


def _tokens(step: SpanNode) -> Iterator[str]:
    cached = f" ({count:,} cached)" if (count := step.get("tokens.cached")) else ""
    yield f"{step.get('tokens.input'):,} in{cached}"
    if count := step.get("tokens.output"):
        yield f"{count:,} out"
    if first_ns := step.get("tokens.first_ns"):
        yield f"first after {wording.duration(first_ns)}"
    if each_ns := step.get("tokens.per_output_ns"):
        yield f"then {wording.duration(each_ns)} each"
    if count := step.get("tokens.preemptions"):
        yield f"preempted {wording.how_often(count)}"


def _stream_summary(step: SpanNode) -> str:
    return (
        f"{wording.counted(step.get('responses.count', 0), 'response')}, "
        f"{wording.size(step.get('responses.bytes', 0))} · "
        f"first after {wording.duration(step.get('responses.first_ns', 0))} · "
        f"longest gap {wording.duration(step.get('responses.longest_gap_ns', 0))}"
    )


def _stream(step: SpanNode, origin_ns: int, ends: int) -> Iterator[Detail]:
    yield Detail("out", _stream_summary(step))
    expected = 0
    for event in abridged(step.events("response"), lambda e: bool(e["attributes"]["codes"]), ends):
        if isinstance(event, int):
            continue  # The indexes show a gap, and also count responses that were never kept.
        facts = event["attributes"]
        if facts["index"] > expected:
            yield Detail("out", f"… {facts['index'] - expected:,} more", "faint")
        expected = facts["index"] + 1
        shown = " ".join(filter(None, [wording.tensors(facts["outputs"]), *facts["codes"]]))
        text = f"#{facts['index']} {_time_offset(event, origin_ns)} {shown}"
        yield Detail("out", text, "warning" if facts["codes"] else "")


def _profile(step: SpanNode, everything: bool) -> Iterator[Detail]:
    if (profile := profile_summary(step)) is None:
        return
    yield Detail("profile", sample_extent(profile) + _shared_suffix(profile), "faint")
    for line in profile["lines"][: None if everything else _PROFILE_LINES]:
        text = f"{percent(line['share'])} {wording.duration(line['ns'])} {line['where']} "
        text += line_behaviour(line)
        yield Detail("profile", text + (f": {line['source']}" if line["source"] else ""))


def _futures(node: SpanNode, ends: int) -> Iterator[Detail]:
    for future in abridged(node.futures(), lambda future: future["state"] != "done", ends):
        if isinstance(future, int):
            yield Detail("future", f"… {future:,} more, all done", "faint")
            continue
        text = wording.future(future)
        if future["end_ns"]:
            lasted = wording.duration(future["end_ns"] - future["start_ns"])
            text += f" {future['state']} after {lasted}"
        else:
            text += " still open"
        text += f", made at {future['where']}" if "where" in future else ""
        text += f": {future['detail']}" if "detail" in future else ""
        yield Detail("future", text + _shared_suffix(future), _TONES.get(future["state"], ""))


def _logs(node: SpanNode, origin_ns: int, ends: int) -> Iterator[Detail]:
    for event in abridged(node.events("log"), lambda e: e["attributes"]["level"] in _TONES, ends):
        if isinstance(event, int):
            yield Detail("log", f"… {event:,} more", "faint")
            continue
        facts = event["attributes"]
        text = f"{_time_offset(event, origin_ns)} {facts['text']}{_shared_suffix(facts)}"
        for line in text.expandtabs(4).split("\n"):
            yield Detail("log", line, _TONES.get(facts["level"], ""))


def _other_events(node: SpanNode, origin_ns: int, ends: int) -> Iterator[Detail]:
    for name in dict.fromkeys(event["name"] for event in node.span["events"]):
        if name in _KNOWN_EVENTS:
            continue
        for event in abridged(node.events(name), lambda _: False, ends):
            if isinstance(event, int):
                yield Detail("event", f"… {event:,} more", "faint")
            else:
                facts = _key_values(event["attributes"])
                yield Detail("event", f"{_time_offset(event, origin_ns)} {name} {facts}")


def _attributes(node: SpanNode) -> Iterator[Detail]:
    if node.kind != "inner":
        return
    ours = ("clearspan.span.kind", "clearspan.shared", "error.type")
    if shown := {key: value for key, value in node.span["attributes"].items() if key not in ours}:
        yield Detail("with", _key_values(shown))


def _key_values(facts: Document) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in facts.items()
    )


def _time_offset(event: Document, origin_ns: int) -> str:
    return f"+{wording.duration(max(0, event['time_ns'] - origin_ns))} "


def _shared_suffix(facts: Document) -> str:
    return " (shared with its batch)" if facts.get("shared") else ""
