"""The part of a verdict that judges a request to a language model by its tokens."""

from collections import defaultdict
from collections.abc import Iterator

from ..tracing.schema import Document
from .critical_path import DECODE, EXECUTE, MODEL_QUEUE, POOL, PREFILL
from .tree import ODD_SIZE_FACTOR, SpanNode
from .usual_tokens import (
    decode_ns_at,
    token_steps,
    uncached_tokens,
    usual_cached_tokens,
    usual_prefill_ns,
)


def scale_to_tokens(request: SpanNode, path: list[Document], usual: Document) -> Document:
    """Return the baseline as it would be if its requests had had this one's tokens.

    This sets the usual times of prefill and decode in `path` to match.
    """
    tokens = usual.get("tokens")
    times: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for step in token_steps(request):
        if model := usual_for(step, usual):
            for stage, took_ns, usual_ns in _stage_times(step, model):
                times[step.name, stage].append((took_ns, usual_ns))
    if not (tokens and times):
        return usual
    token_ns = 0
    for part in path:
        if calls := times.get((part["model"], part["stage"])):
            # Only part of a stage may lie on the critical path, so the ratio is what carries over.
            took_ns, usual_ns = map(sum, zip(*calls, strict=True))
            part["usual_ns"] = round(part["ns"] * usual_ns / took_ns) if took_ns else part["ns"]
            token_ns += part["usual_ns"]
    return usual | {
        "requests": tokens["requests"],
        "median_ns": tokens["overhead_ns"] + token_ns,
        "p90_ns": tokens["overhead_p90_ns"] + token_ns,
    }


def main_token_step(
    request: SpanNode, path: list[Document], slowest: SpanNode | None
) -> SpanNode | None:
    """Choose the language model's step to explain: the bottleneck, or the longest awaited one."""
    awaited = {part["model"] for part in path}
    steps = [step for step in token_steps(request) if step.name in awaited]
    return slowest if slowest in steps else max(steps, key=lambda s: s.duration_ns, default=None)


def usual_for(step: SpanNode, usual: Document | None) -> Document | None:
    """Return the entry for a step's model in the baseline's tokens."""
    models = usual["tokens"]["models"] if usual and usual.get("tokens") else ()
    return next((model for model in models if model["model"] == step.name), None)


def tokens_document(step: SpanNode, usual: Document | None, neighbours: Document) -> Document:
    """Give a step's tokens, and its time in the queue, in prefill and in decode."""
    queue, model = step.stage("queue"), usual_for(step, usual)
    prefill_ns, computed = step.get("tokens.prefill_ns"), uncached_tokens(step)
    document = {
        "span_id": step.span["span_id"],
        "model": step.name,
        "input_tokens": step.get("tokens.input"),
        "cached_tokens": step.get("tokens.cached", 0),
        "output_tokens": step.get("tokens.output", 0),
        "sequences": step.get("tokens.sequences", 1),
        "preemptions": step.get("tokens.preemptions", 0),
        # A remote server gives its tokens, but only its own trace has its queue.
        "queue_ns": queue.duration_ns if queue and not step.is_remote else None,
        "prefill_ns": prefill_ns,
        "decode_ns": step.get("tokens.decode_ns"),
        "first_token_ns": step.get("tokens.first_ns"),
        "per_input_token_ns": prefill_ns and prefill_ns // computed,
        "per_output_token_ns": step.get("tokens.per_output_ns"),
        "sequences_beside": (neighbours.get("engine") or {}).get("sequences_beside"),
        "usual": None,
        "long_input": False,
        "long_output": False,
    }
    if not (usual and model):
        return document
    # Peers of like size say nothing of what size is usual. One call can be compared with the rest.
    most = (usual.get("any_size") or {}).get("tokens") or model
    usual_ns = usual_prefill_ns(model, computed, prefill_ns)
    document["usual"] = {
        "input_tokens": most["input_tokens"],
        "output_tokens": most["output_tokens"],
        # A time that equals the step's own is a bound that it met, and not a measure.
        "per_input_token_ns": usual_ns // computed if usual_ns and usual_ns != prefill_ns else None,
        "per_output_token_ns": model["per_output_token_ns"],
    }
    for side in ("input", "output"):
        limit = ODD_SIZE_FACTOR * most[f"{side}_tokens"]
        document[f"long_{side}"] = document[f"{side}_tokens"] > limit
    return document


def _stage_times(step: SpanNode, usual: Document) -> Iterator[tuple[str, int, int]]:
    """Yield each stage of a step that depends on its tokens, with its time and the usual one.

    A stage with nothing to compare it with is taken to be as usual.
    """
    took_ns = step.get("tokens.prefill_ns", 0)
    # A prompt that missed the cache, when its peers did not, is compared with one that hit it.
    tokens = min(uncached_tokens(step), step.get("tokens.input") - usual_cached_tokens(step, usual))
    usual_ns = usual_prefill_ns(usual, max(1, tokens), took_ns) or took_ns
    yield from ((stage, took_ns, usual_ns) for stage in (PREFILL, POOL))
    if not took_ns and (queue := step.stage("queue")):
        # Until the first token, prefill passes for queue time, so that much of the wait is usual.
        waited_ns = queue.get("queue.model_queue_ns", 0)
        reading_ns = usual_prefill_ns(usual, uncached_tokens(step), waited_ns) or waited_ns
        yield MODEL_QUEUE, waited_ns, min(waited_ns, reading_ns)
    took_ns = step.get("tokens.decode_ns", 0)
    yield DECODE, took_ns, decode_ns_at(step, usual["per_output_token_ns"]) or took_ns
    # The engine sends its spans at the end, so until then its work is one stage of unknown length.
    if step.is_running or (step.error and not any(n.kind == "inner" for n in step.walk())):
        yield EXECUTE, 0, 0
