"""Adds up the tokens of a step and of the models that it called, wherever those ran."""

from collections.abc import Iterable

from . import token_times
from .records import Step, TokenTotals


def own_totals(step: Step) -> TokenTotals | None:
    """Return what a step's own engine or remote server counted, without the step's children."""
    if (usage := step.tokens) is None:
        return step.served_tokens
    decode_ns = token_times.decode_ns(usage) or 0
    return TokenTotals(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        repeated_tokens=usage.repeated_tokens,
        preemptions=usage.preemptions,
        sequences=usage.sequences,
        prefill_ns=token_times.prefill_ns(usage) or 0,
        decode_ns=decode_ns,
        decode_steps=round(token_times.decode_steps(usage)) if decode_ns else 0,
        slots=usage.slots,
        first_token_ns=usage.first_token_ns if usage.output_tokens else 0,
    )


def totals_within(step: Step, span_id: str = "") -> TokenTotals | None:
    """Return the tokens of a step and of all below it. `span_id` is that of the step's record."""
    if not (step.children or step.folds):  # A node comes here for each of a gateway's requests.
        return own_totals(step)
    children = (child for child in step.children or () if is_charged(child, step, span_id))
    below = (totals_within(child, span_id) for child in children)
    return add_totals([own_totals(step), *below, *(fold.tokens for fold in step.folds or ())])


def is_charged(child: Step, parent: Step, span_id: str) -> bool:
    """Say whether a call's tokens count toward `parent`, in the record that has this span ID.

    A call that a whole batch made is in the trace of each member, and counts for only one. If the
    span ID is not known, it counts.
    """
    charged_to = child.origin and child.origin.charged_to
    return not (charged_to and span_id) or charged_to == (span_id, parent.number)


def add_totals(parts: Iterable[TokenTotals | None]) -> TokenTotals | None:
    """Add totals up. The first token is the earliest, and `slots` is the most that any had."""
    known = [part for part in parts if part is not None]
    if len(known) < 2:
        return known[0] if known else None
    return TokenTotals(
        input_tokens=sum(part.input_tokens for part in known),
        output_tokens=sum(part.output_tokens for part in known),
        cached_tokens=sum(part.cached_tokens for part in known),
        repeated_tokens=sum(part.repeated_tokens for part in known),
        preemptions=sum(part.preemptions for part in known),
        sequences=sum(part.sequences for part in known),
        prefill_ns=sum(part.prefill_ns for part in known),
        decode_ns=sum(part.decode_ns for part in known),
        decode_steps=sum(part.decode_steps for part in known),
        slots=max(part.slots for part in known),
        first_token_ns=min(filter(None, (part.first_token_ns for part in known)), default=0),
    )
