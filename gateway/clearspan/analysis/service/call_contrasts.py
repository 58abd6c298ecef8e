"""Lists the traits of sampled calls, by which a selection of them is contrasted with the rest."""

from collections.abc import Iterator, Sequence

from ... import wording
from ...storage.history.summaries import input_key
from ...tracing.schema import Document
from .contrasts import Attribute, Traits, find_contrasts
from .sampled_calls import SampledCall


def contrasts(selected: Sequence[SampledCall], others: Sequence[SampledCall]) -> list[Document]:
    """Return, for each attribute, the value that best tells the groups apart, if one does."""
    ours, theirs = (
        [Traits(_labels_of(call), _amounts_of(call), call.weight) for call in group]
        for group in (selected, others)
    )
    return find_contrasts(ours, theirs, _amount_text)


def _labels_of(call: SampledCall) -> Iterator[tuple[Attribute, str]]:
    yield Attribute("client"), call.sample.client
    yield Attribute("server"), call.server
    if call.sample.code:
        yield Attribute("code"), call.sample.code
    for fact in call.steps[0].inputs:
        yield Attribute("input", fact[0]), input_key(fact)
    for step in call.steps:
        for model, version, digest in ((step.model, step.version, step.digest), *step.served_by):
            yield Attribute("version", model), version
            yield Attribute("version", model), f"{version} (hash {digest})"
        if step.instance:
            yield Attribute("instance", step.model), step.instance
        if step.batch_size:
            yield Attribute("batch_size", step.model), str(step.batch_size)


def _amounts_of(call: SampledCall) -> Iterator[tuple[Attribute, int]]:
    for name, _, _, size in call.steps[0].inputs:
        yield Attribute("input", name), size
    for step in call.steps:
        if step.batch_size:
            yield Attribute("batch_size", step.model), step.batch_size
        yield Attribute("calls", step.model), step.calls
        if step.tokens:
            yield Attribute("input_tokens", step.model), step.tokens.input_tokens
        if step.tokens and not call.sample.code:
            yield Attribute("output_tokens", step.model), step.tokens.output_tokens
        elif not call.sample.code:  # A failure has no responses, and that is no news.
            yield Attribute("responses", step.model), step.responses


def _amount_text(attribute: Attribute, amount: float) -> str:
    return wording.size(amount) if attribute.field == "input" else f"{amount:,.0f}"
