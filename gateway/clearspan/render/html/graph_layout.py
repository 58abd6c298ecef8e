"""Places a directed graph in layers, by Sugiyama's method. It knows nothing of text or SVG.

Edges flow *along* one axis, and the members of a layer stand side by side *across* the other, so
one layout serves for left to right and for top to bottom.

Boxes take the even layers. An edge gets a slot of its own in each layer that it passes, and one of
those slots holds its label. It runs straight through its slots, and bends only in the empty gutters
between layers. So no edge can cross a box or a label, and no label can cover another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

_MARGIN = 4
_BOX_GAP, _EDGE_GAP = 16, 8
_MIN_GUTTER, _MAX_GUTTER = 18, 110
_PORT_OFFSET = 7
_SWEEPS = 8


class Extent(NamedTuple):
    """A size, along the flow and across it."""

    along: float
    across: float


class LayoutEdge(NamedTuple):
    """An edge between two boxes, which are given by their indexes."""

    source: int
    target: int
    label: Extent


@dataclass(eq=False)
class LayerSlot:
    """The room for a box, or for an edge on its way through a layer."""

    layer: int
    length: float = 0
    # The slot reaches this far to each side of its axis, on which edges run.
    before: float = 0
    after: float = 0
    is_box: bool = False
    start: float = 0
    axis: float = 0
    earlier: list["LayerSlot"] = field(default_factory=list, repr=False)
    later: list["LayerSlot"] = field(default_factory=list, repr=False)

    @property
    def end(self) -> float:
        return self.start + self.length


class EdgeRoute(NamedTuple):
    """An edge's way from its source to its target, as (along, across) points.

    An edge from a box to itself has three points, and turns back at the second.
    """

    points: list[tuple[float, float]]
    label: LayerSlot


class GraphLayout(NamedTuple):
    """The boxes and the routes, each in the order in which they were given."""

    boxes: list[LayerSlot]
    routes: list[EdgeRoute]
    size: Extent


def lay_out(
    sizes: Sequence[Extent], edges: Sequence[LayoutEdge], *, labels_before: bool
) -> GraphLayout:
    """Place boxes and route edges. `labels_before` chooses the side of an edge for its label."""
    boxes = [
        LayerSlot(2 * rank, size.along, size.across / 2, size.across / 2, is_box=True)
        for rank, size in zip(_ranks(len(sizes), edges), sizes, strict=True)
    ]
    chains = [_chain(boxes[e.source], boxes[e.target], e.label, labels_before) for e in edges]
    slots = [*boxes, *(slot for chain in chains for slot in chain[1:-1])]
    layers: list[list[LayerSlot]] = [[] for _ in range(1 + max(slot.layer for slot in slots))]
    for slot in slots:
        layers[slot.layer].append(slot)
    _order(layers)
    across = _place_across(layers)
    along = _place_along(layers)
    flows = [c if c[0] is boxes[e.source] else c[::-1] for c, e in zip(chains, edges, strict=True)]
    routes = [
        EdgeRoute(points, chain[1]) for points, chain in zip(_routes(flows), chains, strict=True)
    ]
    return GraphLayout(boxes, routes, Extent(along, across))


def _ranks(count: int, edges: Sequence[LayoutEdge]) -> list[int]:
    """Rank each box after those that feed it. An edge that closes a cycle will point backwards."""
    links = [(edge.source, edge.target) for edge in edges if edge.source != edge.target]
    ranks: dict[int, int] = {}
    while waiting := [box for box in range(count) if box not in ranks]:
        blocked = {target for source, target in links if source not in ranks}
        fed = {target for source, target in links if source in ranks}
        # If every box is blocked, there is a cycle. It is broken where the flow enters it.
        box = min(waiting, key=lambda box: (box in blocked, box not in fed))
        neighbours = (b if a == box else a for a, b in links if box in (a, b))
        ranks[box] = 1 + max((ranks.get(other, -1) for other in neighbours), default=-1)
    return [ranks[box] for box in range(count)]


def _chain(
    source: LayerSlot, target: LayerSlot, label: Extent, labels_before: bool
) -> list[LayerSlot]:
    """Link two boxes through a slot in each layer between them, starting from the earlier box."""
    first, last = sorted((source, target), key=lambda box: box.layer)
    passed = [LayerSlot(n) for n in range(first.layer + 1, max(last.layer, first.layer + 2))]
    passed[0].length = label.along
    passed[0].before, passed[0].after = (label.across, 0) if labels_before else (0, label.across)
    chain = [first, *passed, last]
    for one, other in pairwise(chain[:-1] if first is last else chain):
        one.later.append(other)
        other.earlier.append(one)
    return chain


def _order(layers: list[list[LayerSlot]]) -> None:
    """Reduce crossings, by sorting each layer by the mean position of each slot's neighbours."""
    position = {slot: index for layer in layers for index, slot in enumerate(layer)}
    for sweep in range(_SWEEPS + 1):
        for layer in reversed(layers) if sweep % 2 else layers:
            means = {
                slot: fmean(
                    position[n] for n in (slot.later if sweep % 2 else slot.earlier) or [slot]
                )
                for slot in layer
            }
            layer.sort(key=means.__getitem__)
            position |= {slot: index for index, slot in enumerate(layer)}


def _place_across(layers: list[list[LayerSlot]]) -> float:
    """Bring each slot into line with its neighbours, and return the breadth of the whole."""
    for sweep in range(_SWEEPS + 1):
        for layer in filter(None, reversed(layers) if sweep % 2 else layers):
            sides = ((slot.later if sweep % 2 else slot.earlier) or [slot] for slot in layer)
            _pack(layer, [fmean(other.axis for other in side) for side in sides])
    # Where edges fan out or in, a label is easiest to read beside the box with fewer edges.
    for layer in filter(None, layers[1::2]):
        _pack(layer, [_quieter_end(slot).axis for slot in layer])
    slots = [slot for layer in layers for slot in layer]
    shift = _MARGIN - min(slot.axis - slot.before for slot in slots)
    for slot in slots:
        slot.axis += shift
    return max(slot.axis + slot.after for slot in slots) + _MARGIN


def _quieter_end(slot: LayerSlot) -> LayerSlot:
    before, after = slot.earlier[0], (slot.later or slot.earlier)[0]
    return after if len(after.earlier) < len(before.later) else before


def _pack(layer: list[LayerSlot], wanted: list[float]) -> None:
    """Place slots near `wanted` with no overlap, by the pool-adjacent-violators algorithm."""
    distances = (
        one.after + other.before + (_BOX_GAP if one.is_box or other.is_box else _EDGE_GAP)
        for one, other in pairwise(layer)
    )
    offsets = list(accumulate(distances, initial=0.0))
    pools: list[list[float]] = []
    for axis, offset in zip(wanted, offsets, strict=True):
        pools.append([axis - offset])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    origins = (origin for pool in pools for origin in [fmean(pool)] * len(pool))
    for slot, origin, offset in zip(layer, origins, offsets, strict=True):
        slot.axis = origin + offset


def _place_along(layers: list[list[LayerSlot]]) -> float:
    """Give a layer's slots one start and one length, and return the length of the whole."""
    end = 0.0
    for index, layer in enumerate(layers):
        # Edges that swerve far need a wider gutter, or they would merge into one line.
        swerve = max((abs(s.axis - other.axis) for s in layer for other in s.earlier), default=0)
        start = end + (min(_MAX_GUTTER, _MIN_GUTTER + swerve / 5) if index else _MARGIN)
        length = max((slot.length for slot in layer), default=0)
        for slot in layer:
            slot.start, slot.length = start, length
        end = start + length
    return end + _MARGIN


def _routes(flows: list[list[LayerSlot]]) -> Iterator[list[tuple[float, float]]]:
    """Turn each chain of slots, from an edge's source to its target, into points."""
    starts = {(flow[0], flow[1].layer) for flow in flows}
    tips = {(flow[-1], flow[-2].layer) for flow in flows}

    def port(box: LayerSlot, facing: LayerSlot, offset: float) -> tuple[float, float]:
        # In a cycle, edges both leave and enter one side of a box, and must be told apart.
        is_shared = (box, facing.layer) in starts and (box, facing.layer) in tips
        return box.end if facing.layer > box.layer else box.start, box.axis + offset * is_shared

    for source, *passed, target in flows:
        step = 1 if source.layer < target.layer else -1
        inner = [(along, s.axis) for s in passed for along in (s.start, s.end)[::step]]
        yield [
            port(source, passed[0], -_PORT_OFFSET),
            *(inner[1:] if source is target else inner),
            port(target, passed[-1], _PORT_OFFSET),
        ]
