"""Finds what one group of calls has in common that another lacks, as Honeycomb's BubbleUp does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import wording
from ...storage.history.summaries import input_key
from ...tracing.schema import Document
from .sampled_calls import SampledCall
from .shifts import is_more_common

_MIN_DIFFERENCE = 0.15
_MAX_CONTRASTS = 8
_THRESHOLD_QUANTILES = np.linspace(0, 0.95, 20)


class Attribute(NamedTuple):
    """A property by which calls are compared. `name` is the model or input that it belongs to."""

    field: str
    name: str = ""


def contrasts(selected: Sequence[SampledCall], others: Sequence[SampledCall]) -> list[Document]:
    """Return, for each attribute, the value that best tells the groups apart, if one does."""
    if not (selected and others):
        return []
    calls = [*selected, *others]
    weights = np.array([call.weight for call in calls])
    groups = slice(len(selected)), slice(len(selected), None)
    found: dict[Attribute, Document] = {}
    for attribute, value, has in _candidates(calls, len(selected)):
        ours, theirs = (float(np.average(has[rows], weights=weights[rows])) for rows in groups)
        best = found.get(attribute)
        # The first candidate wins a near tie, since an exact value says more than a threshold.
        least = _difference(best) + 0.02 if best else _MIN_DIFFERENCE
        if ours - theirs >= least and is_more_common(*(has[rows] for rows in groups)):
            found[attribute] = {
                "field": attribute.field,
                "name": attribute.name or None,
                "value": value,
                "selected_share": ours,
                "other_share": theirs,
            }
    return sorted(found.values(), key=_difference, reverse=True)[:_MAX_CONTRASTS]


def _difference(contrast: Document) -> float:
    return float(contrast["selected_share"] - contrast["other_share"])


def _candidates(calls: list[SampledCall], selected: int) -> Iterator[tuple[Attribute, str, Any]]:
    """Yield each value that the first `selected` calls have, with a mask of all that have it."""
    rows: dict[tuple[Attribute, str], list[int]] = defaultdict(list)
    amounts: dict[Attribute, Any] = defaultdict(lambda: np.full(len(calls), np.nan))
    for row, call in enumerate(calls):
        for labelled in _labels_of(call):
            rows[labelled].append(row)
        for attribute, amount in _amounts_of(call):
            amounts[attribute][row] = amount
    for (attribute, value), having in rows.items():
        if having[0] < selected and len(having) > 1:
            has = np.zeros(len(calls), bool)
            has[having] = True
            yield attribute, value, has
    for attribute, column in amounts.items():
        known = column[:selected][~np.isnan(column[:selected])]
        if not len(known) or np.nanmin(column) == np.nanmax(column):
            continue
        for limit in np.unique(np.quantile(known, _THRESHOLD_QUANTILES, method="lower")):
            yield attribute, f"{_amount_text(attribute, limit)} or more", column >= limit
        for limit in np.unique(np.quantile(known, 1 - _THRESHOLD_QUANTILES, method="higher")):
            yield attribute, f"{_amount_text(attribute, limit)} or less", column <= limit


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
