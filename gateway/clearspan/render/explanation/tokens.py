"""The sentences of `why` about a language model: its tokens, and what delayed it in the engine."""

from collections.abc import Iterator

from ... import wording
from ...analysis.critical_path import DECODE, MODEL_QUEUE, PREFILL
from ...tracing.schema import Document

_HINTS = {
    "long_prompt_ahead": "set `long_prefill_token_threshold`, or lower `max_num_batched_tokens`, "
    "in the model.json of `{model}`, so that others run between a long prompt's chunks; or give "
    "long prompts a model of their own",
    "slots_busy": "raise `max_num_seqs` in the model.json of `{model}` if its KV cache has room, "
    "or add an instance or a replica",
    "preempted": "give `{model}` a larger KV cache, with `gpu_memory_utilization` or "
    "`kv_cache_memory_bytes` in its model.json, or lower `max_num_seqs`",
    "prefix_not_kept": "in the model.json of `{model}`, set `enable_prefix_caching` if it is off; "
    "otherwise enlarge the KV cache with `gpu_memory_utilization` or `kv_cache_memory_bytes`",
    "prefix_differs": "keep the start of the prompts the same, and put what varies, such as a date "
    "or a user's name, at the end",
}
_UNKNOWN_START = "the engine does not say when prefill began, so it counts as queue time"
_PHASES = {MODEL_QUEUE: "in the queue", PREFILL: "in prefill", DECODE: "in decode"}


def token_facts(verdict: Document) -> list[tuple[str, str]]:
    """List the time in the queue, in prefill and in decode, each with its label."""
    if not (tokens := verdict["tokens"]):
        return []
    usual = tokens["usual"] or {}
    queue = "on the other server, whose trace has it"
    if tokens["queue_ns"] is not None:
        queue = wording.duration(tokens["queue_ns"])
    prompt = wording.counted(tokens["input_tokens"], "token")
    if tokens["prefill_ns"] is None:
        return [("queue", queue), ("prefill", f"{prompt}; until the first token, {_UNKNOWN_START}")]
    cached = f", of which {count:,} cached" if (count := tokens["cached_tokens"]) else ""
    prefill = f"{wording.duration(tokens['prefill_ns'])} for {prompt}{cached}"
    facts = [("queue", queue), ("prefill", prefill + _pace(tokens, usual, "per_input_token_ns"))]
    if tokens["per_output_token_ns"]:
        made = wording.counted(tokens["output_tokens"], "token")
        made += f" in {count:,} sequences" if (count := tokens["sequences"]) > 1 else ""
        decode = f"{wording.duration(tokens['decode_ns'])} for {made}"
        facts.append(("decode", decode + _pace(tokens, usual, "per_output_token_ns")))
    return facts


def token_notes(verdict: Document) -> Iterator[str]:
    """Say whether the request was long, and then what delayed it."""
    if not (tokens := verdict["tokens"]):
        return
    if verdict["large"]:
        usual = tokens["usual"]
        if tokens["long_input"]:
            size = f"{tokens['input_tokens']:,} tokens, and most have {usual['input_tokens']:,}"
            yield f"its prompt is long: it has {size}"
        if tokens["long_output"]:
            size = f"{tokens['output_tokens']:,} tokens, and most have {usual['output_tokens']:,}"
            yield f"its output is long: it has {size}"
    for cause in tokens["causes"]:
        yield from _cause_notes(cause, tokens)
    beside = round(tokens["sequences_beside"] or 0)
    if (
        verdict["slow"]
        and verdict["bottleneck"]["stage"] == DECODE
        and beside
        and not tokens["causes"]
    ):
        others = wording.counted(beside, "other sequence")
        yield f"on average, it shared the engine's steps with {others}"


def token_hints(verdict: Document) -> Iterator[str]:
    if tokens := verdict["tokens"]:
        yield from (_HINTS[c["cause"]].format(model=tokens["model"]) for c in tokens["causes"])


def named_requests(verdict: Document) -> Iterator[tuple[Document, Document]]:
    """Yield each other request that a cause names, after that cause."""
    for cause in verdict["tokens"]["causes"] if verdict["tokens"] else ():
        yield from ((cause, other) for other in cause.get("requests", ()))


def caller_name(other: Document) -> str:
    """Name another request, and its client if that is known."""
    name = wording.short_id(other["span_id"])
    # A completion's ID is made from its span ID, unless the client gave one.
    if other["request_id"] and other["span_id"] not in other["request_id"]:
        name += f" ({other['request_id']})"
    return f"{name} from client {other['client']}" if other.get("client") else name


def token_counts(other: Document) -> str:
    """Give another request's tokens, or nothing if it has none."""
    if other.get("input_tokens") is None:
        return ""
    return (
        f"{wording.counted(other['input_tokens'], 'token')} in and {other['output_tokens']:,} out"
    )


def _pace(tokens: Document, usual: Document, key: str) -> str:
    unit = "apart"  # The first output token comes with the prefill, so decode has one fewer.
    if key == "per_input_token_ns":
        unit = "per uncached token" if tokens["cached_tokens"] else "each"
    typical = f", usually {_fine_duration(usual[key])}" if usual.get(key) else ""
    return f": {_fine_duration(tokens[key])} {unit}{typical}"


def _fine_duration(ns: int) -> str:
    """Format a token's time. A GPU reads one in microseconds, which `duration` would round away."""
    return f"{ns / 1000:.2g} µs" if ns < 99_500 else wording.duration(ns)


def _cause_notes(cause: Document, tokens: Document) -> Iterator[str]:
    cost = f"about {wording.duration(cause['ns'])}"
    cached = f"{tokens['cached_tokens']:,} of its {tokens['input_tokens']:,} tokens"
    match cause["cause"]:
        case "long_prompt_ahead":
            first = cause["requests"][0]
            phase = _PHASES[max(cause["stages"], key=cause["stages"].get)]
            prompts = (
                "a long prompt was"
                if cause["count"] == 1
                else f"{cause['count']:,} long prompts were"
            )
            mostly = "mostly " if len(cause["stages"]) > 1 else ""
            yield f"{prompts} ahead, which cost it {cost}, {mostly}{phase}"
            yield (
                f"request {caller_name(first)} had a prompt of {first['input_tokens']:,} tokens, "
                f"whose prefill took {wording.duration(first['prefill_ns'])}"
            )
        case "slots_busy":
            slots = (
                "the only slot was" if cause["slots"] == 1 else f"all {cause['slots']:,} slots were"
            )
            held = f", held by {wording.counted(cause['count'], 'other request')}"
            yield f"{slots} busy for {wording.duration(cause['ns'])} of its wait" + (
                held if cause["count"] else ", with this request's own calls"
            )
            for first in cause["requests"][:1]:
                counts = f", with {counts}" if (counts := token_counts(first)) else ""
                took = wording.duration(first["held_ns"])
                yield f"request {caller_name(first)} held one longest, for {took}{counts}"
        case "preempted":
            how_often = wording.how_often(tokens["preemptions"])
            yield (
                f"it was preempted {how_often}, which cost it {cost}: "
                "the KV cache was full, so it waited and its tokens were computed again"
            )
        case "prefix_not_kept":
            yield (
                f"it missed the prefix cache, which cost it {cost}: the cache supplied {cached}, "
                f"though {cause['cacheable_tokens']:,} repeat an earlier prompt, so they were "
                "evicted or the cache is off"
            )
        case "prefix_differs":
            usual_share = wording.percent(cause["cacheable_tokens"] / tokens["input_tokens"])
            yield (
                f"it missed the prefix cache, which cost it {cost}: the cache supplied {cached}, "
                f"and usually {usual_share} of such a prompt, so something near its start differs"
            )
