"""Reduces a request's peers to what is usual: one time in all, and one for each stage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low

from ..storage.history.samples import Sample, StepSample
from ..tracing.records import Record
from ..tracing.schema import Document
from ..tracing.spans import spans_of, tensor_document
from . import critical_path as stages
from .observations import Observation, Observations, median_ns, p90_ns
from .tree import SpanNode, input_bytes, span_tree
from .usual_tokens import usual_tokens_document

_MAX_SUMMARIZED_STEPS = 1000
_StageTimes = dict[str, dict[str, int]]  # The keys are a model, and then a stage.


def usual_document(peers: Observations, remote_parts: Mapping[str, Sequence[Record]]) -> Document:
    """Summarize peers. `remote_parts` has other servers' records, by their caller's span ID."""
    peers = _affordable(peers)
    records = [each.source for each in peers if isinstance(each.source, Record)]
    trees = [_tree(record, remote_parts.get(record.span_id, ())) for record in records]
    if is_traced := len(records) == len(peers):
        times = [_traced_times(tree) for tree in trees]
        calls = [_traced_call(step) for tree in trees for step in tree.steps()]
    else:
        times = [_sampled_times(each) for each in peers]
        calls = [_sampled_call(step) for each in peers for step in each.steps.values()]
    return {
        "requests": len(peers),
        "median_ns": median_ns(peers),
        "p90_ns": p90_ns(peers),
        "source": "traces" if is_traced else "history",
        "stages": list(_median_stages(times)),
        "models": list(_median_calls(calls)),
        "tokens": usual_tokens_document(
            trees, [e.source for e in peers if isinstance(e.source, Sample)]
        ),
    }


def size_document(requests: Observations) -> Document:
    """Describe the median-sized of some requests, and give their median time."""
    middle = sorted(requests, key=lambda each: each.input_bytes)[(len(requests) - 1) // 2]
    calls = [call for each in requests for call in each.tokens]
    medians = map(median_low, zip(*calls, strict=True))
    return {
        "median_ns": median_ns(requests),
        "tokens": dict(zip(("input_tokens", "output_tokens"), medians, strict=False)) or None,
        "inputs": [tensor_document(fact) for fact in middle.source.steps[0].inputs],
        "responses": median_low([e.responses for e in requests if e.responses is not None] or [0]),
    }


def _affordable(peers: Observations) -> Observations:
    """Leave the earliest peers out if the traces are too long to turn them all into spans."""
    steps = 0
    for count, each in enumerate(reversed(peers), 1):
        steps += sum(1 for _ in each.source.walk()) if isinstance(each.source, Record) else 0
        if steps >= _MAX_SUMMARIZED_STEPS:
            return peers[-count:]
    return peers


def _tree(record: Record, remote_parts: Sequence[Record]) -> SpanNode:
    spans = [span for part in (record, *remote_parts) for span in spans_of(part, private=False)]
    return span_tree(spans, record.end_wall_ns, record.span_id)


def _traced_times(tree: SpanNode) -> _StageTimes:
    """Count a step off the critical path too, since it may be on that of another request."""
    times: _StageTimes = defaultdict(dict)
    for node in (tree, *tree.steps()):
        if node.model not in times:
            known = set(times)
            for part in stages.critical_path(node):
                if part.model not in known:
                    times[part.model][part.stage] = part.ns
    return times


def _sampled_times(observation: Observation) -> _StageTimes:
    """Give the few stages that the history tells apart."""
    return {
        model: {
            stages.BUSY: step.queue_ns,
            stages.BATCHING: step.batching_ns,
            stages.REMOTE if step.dispatch == "remote" else stages.EXECUTE: step.work_ns,
        }
        for model, step in observation.steps.items()
        if step.dispatch
    }


def _traced_call(step: SpanNode) -> Document:
    return {
        "model": step.name,
        "inputs": step.get("inputs", []),
        "responses": step.get("responses.count", 0),
        "hash": step.get("model.hash", ""),
    }


def _sampled_call(step: StepSample) -> Document:
    inputs = [tensor_document(fact) for fact in step.inputs]
    return {"model": step.model, "inputs": inputs, "responses": 0, "hash": step.digest}


def _median_stages(requests: list[_StageTimes]) -> Iterator[Document]:
    for model in dict.fromkeys(model for times in requests for model in times):
        runs = [times[model] for times in requests if model in times]
        for stage in dict.fromkeys(stage for run in runs for stage in run):
            yield {"model": model, "stage": stage, "ns": median_low(r.get(stage, 0) for r in runs)}


def _median_calls(calls: list[Document]) -> Iterator[Document]:
    by_model = defaultdict(list)
    for call in calls:
        by_model[call["model"]].append(call)
    for model, own in by_model.items():
        by_size = sorted(own, key=lambda call: input_bytes(call["inputs"]))
        yield {
            "model": model,
            "inputs": by_size[(len(own) - 1) // 2]["inputs"],
            "responses": median_low(call["responses"] for call in own),
            "hashes": list(dict.fromkeys(call["hash"] for call in own)),
        }
