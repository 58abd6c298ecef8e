"""Names what delayed a call inside a language model's engine, and estimates what each cost.

Preemption, a missed cache and long prompts all happen on a healthy engine. So one is named only if
it cost this request a fair share of its time. Time that one cause explains is not given to another.
"""

from collections import Counter

from ..tracing.schema import Document
from .critical_path import DECODE, MODEL_QUEUE, PREFILL
from .tree import SpanNode
from .usual_tokens import decode_ns_at, uncached_tokens, usual_cached_tokens, usual_prefill_ns

# Another prompt is long if the engine computed this many times the usual number of tokens for it.
_LONG_PROMPT_FACTOR = 4
# The cache holds whole blocks, and the last token is always computed, so a few always miss.
_MIN_MISSED_TOKENS = 64
_MAX_NAMED_PROMPTS = 3


def token_causes(
    step: SpanNode, usual: Document | None, neighbours: Document, min_ns: float
) -> list[Document]:
    """List the causes that cost a step at least `min_ns`, the costliest first.

    `usual` is its model's entry in the baseline's tokens, and `neighbours` its own in `steps`.
    """
    engine = neighbours.get("engine") or {}
    causes: list[Document] = []
    explained: Counter[str] = Counter()

    def consider(cause: Document | None) -> None:
        if cause and (ns := sum(cause["stages"].values())) >= min_ns:
            stages = {stage: lost_ns for stage, lost_ns in cause["stages"].items() if lost_ns > 0}
            causes.append(cause | {"ns": ns, "stages": stages})
            explained.update(stages)

    consider(_long_prompts(step, usual, engine))
    consider(_busy_slots(step, neighbours, explained))
    consider(_missed_cache(step, usual, explained))
    consider(_preemption(step, usual, engine, explained))
    return sorted(causes, key=lambda cause: -cause["ns"])


def _long_prompts(step: SpanNode, usual: Document | None, engine: Document) -> Document | None:
    own_tokens = uncached_tokens(step)
    ordinary_tokens = usual["uncached_tokens"] if usual else own_tokens
    prompts = [
        prompt
        for prompt in engine.get("prompts", ())
        if prompt["uncached_tokens"] > _LONG_PROMPT_FACTOR * ordinary_tokens
    ]
    if not prompts:
        return None
    lost = {stage: _covered_ns(prompts, stage) for stage in (MODEL_QUEUE, PREFILL, DECODE)}
    # Prompts that are read together share the engine's steps in proportion to their tokens.
    their_tokens = sum(p["uncached_tokens"] for p in prompts if p["overlap_ns"][PREFILL])
    lost[PREFILL] = lost[PREFILL] * their_tokens // (their_tokens + own_tokens)
    # With small chunks of prefill, decoding goes on meanwhile, and little may be lost.
    pace_ns = usual["per_output_token_ns"] if usual else None
    if (excess_ns := _decode_excess_ns(step, pace_ns)) is not None:
        lost[DECODE] = min(lost[DECODE], excess_ns)
    return {
        "cause": "long_prompt_ahead",
        "stages": lost,
        "count": len(prompts),
        "requests": prompts[:_MAX_NAMED_PROMPTS],
    }


def _covered_ns(prompts: list[Document], stage: str) -> int:
    """Add up the prompts' overlaps with a stage. Those that were read together count once."""
    total_ns = until_ns = 0
    for prompt in sorted(prompts, key=lambda prompt: prompt["start_ns"]):
        shared_ns = max(0, until_ns - prompt["start_ns"])
        if (ns := prompt["overlap_ns"][stage]) > 0:
            total_ns += max(0, min(ns, prompt["prefill_ns"] - shared_ns))
            until_ns = max(until_ns, prompt["start_ns"] + prompt["prefill_ns"])
    return total_ns


def _busy_slots(step: SpanNode, neighbours: Document, explained: Counter[str]) -> Document | None:
    if not (engine := neighbours.get("engine")):
        return None
    return {
        "cause": "slots_busy",
        "stages": {MODEL_QUEUE: engine["full_ns"] - explained[MODEL_QUEUE]},
        "slots": step.get("tokens.slots"),
        "count": neighbours["ahead_count"],
        "requests": neighbours["ahead"],
    }


def _missed_cache(
    step: SpanNode, usual: Document | None, explained: Counter[str]
) -> Document | None:
    cached, repeated = step.get("tokens.cached", 0), step.get("tokens.repeated", 0)
    if repeated - cached >= _MIN_MISSED_TOKENS:
        cause, cacheable = "prefix_not_kept", repeated
    else:
        cause, cacheable = "prefix_differs", usual_cached_tokens(step, usual) if usual else 0
    if cacheable - cached < _MIN_MISSED_TOKENS:
        return None
    own_ns = step.get("tokens.prefill_ns", 0) - explained[PREFILL]
    lost_ns = own_ns * (cacheable - cached) // uncached_tokens(step)
    return {"cause": cause, "stages": {PREFILL: lost_ns}, "cacheable_tokens": cacheable}


def _preemption(
    step: SpanNode, usual: Document | None, engine: Document, explained: Counter[str]
) -> Document | None:
    if not step.get("tokens.preemptions"):
        return None
    # Calls that ran beside it show the pace under that load, which is not preemption's doing.
    pace_ns = engine.get("per_output_token_ns") or (usual and usual["per_output_token_ns"])
    lost = {DECODE: _decode_excess_ns(step, pace_ns or None) or _longest_pause_ns(step)}
    prefill_ns = step.get("tokens.prefill_ns")
    if usual and (usual_ns := usual_prefill_ns(usual, uncached_tokens(step), prefill_ns)):
        lost[PREFILL] = prefill_ns - usual_ns
    stages = {stage: max(0, ns - explained[stage]) for stage, ns in lost.items()}
    return {"cause": "preempted", "stages": stages}


def _decode_excess_ns(step: SpanNode, pace_ns: int | None) -> int | None:
    """Estimate the time that decode lost, or return None without a pace to compare with."""
    if (paced_ns := decode_ns_at(step, pace_ns)) is None:
        return None
    return max(_longest_pause_ns(step), int(step.get("tokens.decode_ns")) - paced_ns)


def _longest_pause_ns(step: SpanNode) -> int:
    """Return the longest gap in a stream beyond one token's time, unless its reader caused it."""
    gap_ns = step.get("responses.longest_gap_ns", 0) - step.get("responses.paused_ns", 0)
    gap_ns = min(gap_ns, step.get("tokens.decode_ns", 0))
    return max(0, int(gap_ns - step.get("tokens.per_output_ns", 0)))
