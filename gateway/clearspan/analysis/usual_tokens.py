"""Says what is usual for a language model per token, and so what one call should have taken.

A request's time is split into the time for its tokens, which is prefill and decode, and the
*overhead*, which is all the rest. Peers give a usual overhead and a usual pace. Those give a usual
time for a request of any length.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

from ..storage.history.samples import Sample
from ..tracing.records import TokenTotals
from ..tracing.schema import Document
from .critical_path import TOKEN_STAGES, critical_path
from .tree import ODD_SIZE_FACTOR, SpanNode

_MIN_LIKE_PROMPTS = 3
_MOSTLY_CACHED = 0.5


class _PeerCall(NamedTuple):
    """A peer's call to a language model, from a trace or from the history."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int
    prefill_ns: int | None
    per_output_token_ns: int | None


def token_steps(root: SpanNode) -> list[SpanNode]:
    """List the steps that have tokens. A remote one yields to the steps that its server traced."""
    counted = [step for step in root.steps() if step.get("tokens.input") is not None]
    return [s for s in counted if not (s.is_remote and any(b is not s for b in s.steps()))]


def usual_tokens_document(trees: Sequence[SpanNode], samples: Sequence[Sample]) -> Document | None:
    """Summarize the peers that ran a language model, if any did."""
    calls: dict[str, list[_PeerCall]] = defaultdict(list)
    overheads = []
    for tree in trees:
        if steps := token_steps(tree):
            for step in steps:
                calls[step.name].append(_traced_call(step))
            parts = [part for part in critical_path(tree) if part.stage in TOKEN_STAGES]
            overheads.append(tree.duration_ns - sum(p.ns for p in parts if p.model in calls))
    for sample in samples:
        if counted := [(step, step.tokens) for step in sample.steps if step.tokens]:
            for sampled, totals in counted:
                calls[sampled.model].append(_sampled_call(totals, max(1, sampled.calls)))
            token_ns = sum(min(s.path_ns, t.prefill_ns + t.decode_ns) for s, t in counted)
            overheads.append(max(0, sample.total_ns - token_ns))
    if not overheads:
        return None
    return {
        "requests": len(overheads),
        "overhead_ns": median_low(overheads),
        "overhead_p90_ns": sorted(overheads)[(len(overheads) - 1) * 9 // 10],
        "models": [_model_document(model, own) for model, own in calls.items()],
    }


def uncached_tokens(step: SpanNode) -> int:
    return max(1, int(step.get("tokens.input") - step.get("tokens.cached", 0)))


def usual_cached_tokens(step: SpanNode, usual: Document) -> int:
    """Return how much of a prompt is usually cached, or 0 unless like ones mostly are."""
    size = step.get("tokens.input")
    shares = [
        prompt["cached_tokens"] / prompt["input_tokens"]
        for prompt in usual["prompts"]
        if _is_like(prompt["input_tokens"], size)
    ]
    share = median_low(shares) if len(shares) >= _MIN_LIKE_PROMPTS else 0
    return round(share * size) if share >= _MOSTLY_CACHED else 0


def usual_prefill_ns(usual: Document, tokens: int, took_ns: int | None) -> int | None:
    """Return the usual time to compute this many tokens, for a step whose prefill took `took_ns`.

    Prefill has a fixed cost as well as one for each token, so only prompts of like size give a
    fair time. Others give an upper bound, and a step that stayed within it counts as usual.
    """
    peers = [
        (max(1, prompt["input_tokens"] - prompt["cached_tokens"]), prompt["prefill_ns"])
        for prompt in usual["prompts"]
    ]
    if took_ns is None or not peers:
        return None
    like = [(size, ns) for size, ns in peers if _is_like(size, tokens)]
    if len(like) >= _MIN_LIKE_PROMPTS:
        return int(median_low(ns * tokens / size for size, ns in like))
    peers.sort(key=lambda peer: max(peer[0], tokens) / min(peer[0], tokens))
    bounds = (ns * max(1, tokens / size) for size, ns in peers[:_MIN_LIKE_PROMPTS])
    return min(took_ns, int(median_low(bounds)))


def decode_ns_at(step: SpanNode, per_token_ns: int | None) -> int | None:
    """Return how long a step's decode would have taken at another pace."""
    if not (per_token_ns and (own_ns := step.get("tokens.per_output_ns"))):
        return None
    return int(step.get("tokens.decode_ns") * per_token_ns / own_ns)


def _traced_call(step: SpanNode) -> _PeerCall:
    names = ("input", "cached", "output", "prefill_ns", "per_output_ns")
    return _PeerCall(*(step.get(f"tokens.{name}") for name in names))


def _sampled_call(totals: TokenTotals, calls: int) -> _PeerCall:
    """Give the mean of a request's calls to one model, which the history adds up."""
    return _PeerCall(
        totals.input_tokens // calls,
        totals.cached_tokens // calls,
        totals.output_tokens // calls,
        totals.prefill_ns // calls or None,
        totals.decode_ns // totals.decode_steps if totals.decode_steps else None,
    )


def _model_document(model: str, calls: list[_PeerCall]) -> Document:
    prompt_keys = ("input_tokens", "cached_tokens", "prefill_ns")
    return {
        "model": model,
        "input_tokens": _median(call.input_tokens for call in calls),
        "uncached_tokens": _median(call.input_tokens - call.cached_tokens for call in calls),
        "output_tokens": _median(call.output_tokens for call in calls),
        "per_output_token_ns": _median(call.per_output_token_ns for call in calls),
        "prompts": [
            {key: getattr(call, key) for key in prompt_keys}
            for call in calls
            if call.input_tokens and call.prefill_ns is not None
        ],
    }


def _median(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return median_low(known) if known else None


def _is_like(one: int, other: int) -> bool:
    return max(one, other) <= ODD_SIZE_FACTOR * min(one, other)
