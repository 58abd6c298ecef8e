"""Joins the families that engines count in their workers with those that Python models declare.

Prometheus refuses a whole page on which a name has two meanings, so each name is written once.
"""

from collections.abc import Callable, Iterable

from clearspan_engines.protocol.queries import EngineFamily

from .text import TextFamily, TextSample

# OpenMetrics reserves these endings of a family's name, even where no sample has them.
_SUFFIXES = {
    "counter": ("", "_total", "_created"),
    "gauge": ("",),
    "histogram": ("", "_bucket", "_count", "_sum", "_created"),
}


def merge_families(
    declared: Iterable[TextFamily],
    from_engines: Iterable[EngineFamily],
    on_clash: Callable[[str], None],
) -> list[TextFamily]:
    """Put all the series of a name and type in one family.

    An engine's family whose name is taken by one of another type is left out, and `on_clash` gets
    its name. Of two series with the same labels, the first is kept.
    """
    merged = {family.name: family for family in declared}
    taken = {name for family in merged.values() for name in _names(family.name, family.kind)}
    label_sets: dict[str, set[frozenset[tuple[str, str]]]] = {}
    for family in from_engines:
        name, names = family.name, _names(family.name, family.kind)
        if name not in merged and taken.isdisjoint(names):
            merged[name] = TextFamily(name, family.kind, family.description, [])
            taken |= names
        if name not in merged or merged[name].kind != family.kind:
            on_clash(name)
            continue
        if name not in label_sets:
            label_sets[name] = _label_sets(merged[name])
        for series in family.series:
            if (key := frozenset(series.labels.items())) in label_sets[name]:
                continue
            label_sets[name].add(key)
            merged[name].samples.extend(
                TextSample(series.labels | {"le": bound} if bound else series.labels, value, suffix)
                for suffix, bound, value in series.samples
            )
    return list(merged.values())


def _names(name: str, kind: str) -> set[str]:
    """Return every name that a family occupies, in either text format."""
    stem = name.removesuffix("_total") if kind == "counter" else name
    return {stem + suffix for suffix in _SUFFIXES[kind]}


def _label_sets(family: TextFamily) -> set[frozenset[tuple[str, str]]]:
    return {frozenset(s.labels.items()) for s in family.samples if s.suffix != "_bucket"}
