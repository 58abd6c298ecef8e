"""Finds what one group of calls has in common that another lacks, as Honeycomb's BubbleUp does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...tracing.schema import Document
from .shifts import MIN_ABOVE, is_more_common

_MIN_DIFFERENCE = 0.15
_MAX_CONTRASTS = 8
_THRESHOLD_QUANTILES = np.linspace(0, 0.95, 20)


class Attribute(NamedTuple):
    """A property by which calls are compared. `name` is the model or input that it belongs to."""

    field: str
    name: str = ""


class Traits(NamedTuple):
    """One call's attributes. Labels are compared for equality, and amounts with a threshold."""

    labels: Iterable[tuple[Attribute, str]]
    amounts: Iterable[tuple[Attribute, float]]
    weight: float = 1


def find_contrasts(
    selected: Sequence[Traits],
    others: Sequence[Traits],
    word_amount: Callable[[Attribute, float], str],
    min_hits: int = MIN_ABOVE,
) -> list[Document]:
    """Return, for each attribute, the value that best tells the groups apart, if one does."""
    if not (selected and others):
        return []
    calls = [*selected, *others]
    weights = np.array([call.weight for call in calls])
    groups = slice(len(selected)), slice(len(selected), None)
    found: dict[Attribute, Document] = {}
    for attribute, value, has in _candidates(calls, len(selected), word_amount):
        ours, theirs = (float(np.average(has[rows], weights=weights[rows])) for rows in groups)
        best = found.get(attribute)
        # The first candidate wins a near tie, since an exact value says more than a threshold.
        least = _difference(best) + 0.02 if best else _MIN_DIFFERENCE
        if ours - theirs >= least and is_more_common(has[groups[0]], has[groups[1]], min_hits):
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


def _candidates(
    calls: list[Traits], selected: int, word_amount: Callable[[Attribute, float], str]
) -> Iterator[tuple[Attribute, str, Any]]:
    """Yield each value that the first `selected` calls have, with a mask of all that have it."""
    rows: dict[tuple[Attribute, str], list[int]] = defaultdict(list)
    amounts: dict[Attribute, Any] = defaultdict(lambda: np.full(len(calls), np.nan))
    for row, call in enumerate(calls):
        for labelled in call.labels:
            rows[labelled].append(row)
        for attribute, amount in call.amounts:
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
            yield attribute, f"{word_amount(attribute, limit)} or more", column >= limit
        for limit in np.unique(np.quantile(known, 1 - _THRESHOLD_QUANTILES, method="higher")):
            yield attribute, f"{word_amount(attribute, limit)} or less", column <= limit
