"""Works out, before any request, on which branches each step runs and each tensor is set.

A *branch* is a choice of values for the conditions. A step runs if its own condition is met, and
its required inputs are set. A tensor is set if one of the steps that make it runs. Nested
ensembles are followed, so a condition that is passed into one is still known to be the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from .graph import Node, Streams, depth_first, producers
from .logic import ALWAYS, NEVER, Formula, Logic

# A step or a tensor may be below different streams on different branches. This maps each such
# nesting of streams to the branches on which it applies.
Places = dict[Streams, Formula]


class Clash(NamedTuple):
    """Two independent streams that meet at a step, when it reads `tensor`."""

    node: Node
    tensor: str
    positions: frozenset[int]


class _Variable(NamedTuple):
    """The value of a tensor. `path` has the nested ensembles that it is in, outermost first."""

    path: tuple[Node, ...]
    tensor: str


class Branches:
    """The formulas of one ensemble, whose steps must have no cycle."""

    def __init__(
        self,
        nodes: Sequence[Node],
        *,
        unknown_is_optional: bool = False,
        logic: Logic | None = None,
        path: tuple[Node, ...] = (),
        given: Callable[[str], Formula] | None = None,
    ) -> None:
        """With `unknown_is_optional`, an input that a step's signature lacks counts as optional.

        The other options are for a nested ensemble. `given` says when each of its inputs is true.
        """
        self.logic = logic or Logic()
        self.runs: dict[Node, Formula] = {}
        self._unknown_is_optional = unknown_is_optional
        self._path, self._given = path, given
        self._made_by = producers(nodes)
        self._nested: dict[Node, Branches] = {}
        # Formulas stay small only if the conditions of one chain of steps are numbered together.
        for node in depth_first(nodes):
            self._add_step(node)

    def makes(self, node: Node, tensor: str) -> Formula:
        """Return the branches on which this step sets the tensor."""
        if nested := self._nested.get(node):
            return self.logic.all_of(self.runs[node], nested.is_set(_output_for(node, tensor)))
        return self.runs[node]

    def is_set(self, tensor: str) -> Formula:
        if tensor not in self._made_by:
            return ALWAYS
        return self.logic.any_of(self.makes(node, tensor) for node in self._made_by[tensor])

    def describe(self, formula: Formula) -> str:
        """Put one of a formula's branches into words, as in "when `a` is true and `b` is false"."""
        parts = []
        for variable, value in self.logic.example(formula).items():
            assert isinstance(variable, _Variable)
            owner = f" of `{variable.path[-1].signature.model}`" if variable.path else ""
            parts.append(f"`{variable.tensor}`{owner} is {'true' if value else 'false'}")
        return f"when {' and '.join(parts)}" if parts else "on every branch"

    def trace_streams(self) -> tuple[dict[Node, Places], list[Clash]]:
        """Find the streams above each step, and the steps at which independent streams meet.

        A decoupled step opens a stream only on the branches on which it runs.
        """
        logic = self.logic
        of_node: dict[Node, Places] = {}
        clashes: list[Clash] = []
        for node in self.runs:
            places: Places = {(): ALWAYS}
            for tensor in filter(self._made_by.__contains__, node.reads):
                met: set[frozenset[int]] = set()
                options: list[tuple[Streams, Formula]] = []
                # A tensor is known to be unset only where all its makers have been decided.
                unset: Places = {(): logic.negate(self.is_set(tensor))}
                for maker in self._made_by[tensor]:
                    made_in = self._places_of_outputs(maker, of_node[maker])
                    makes = self.makes(maker, tensor)
                    options += [(at, logic.all_of(when, makes)) for at, when in made_in.items()]
                    unset = self._join(unset, made_in, met)
                places = self._join(places, self._merge([*options, *unset.items()]), met)
                clashes += [Clash(node, tensor, pair) for pair in sorted(met, key=sorted)]
            of_node[node] = places
        return of_node, clashes

    def _add_step(self, node: Node) -> None:
        logic, specs = self.logic, node.signature.inputs
        needs = [
            self.is_set(tensor)
            for name, tensor in node.input_map.items()
            if not (specs[name].optional if name in specs else self._unknown_is_optional)
        ]
        if node.condition:
            tensor, value = node.condition
            is_true = self._is_true(tensor)
            needs += [self.is_set(tensor), is_true if value else logic.negate(is_true)]
        self.runs[node] = logic.all_of(*needs)
        if node.inner:
            self._nested[node] = Branches(
                node.inner,
                unknown_is_optional=self._unknown_is_optional,
                logic=logic,
                path=(*self._path, node),
                given=partial(self._is_true_for, node),
            )

    def _is_true(self, tensor: str) -> Formula:
        """Return the branches on which a tensor is set, and true."""
        variable = _Variable(self._path, tensor)
        if tensor not in self._made_by:
            return self._given(tensor) if self._given else self.logic.variable(variable)
        options = []
        for node in self._made_by[tensor]:
            if nested := self._nested.get(node):
                value = nested._is_true(_output_for(node, tensor))
            else:
                value = self.logic.variable(variable)
            options.append(self.logic.all_of(self.runs[node], value))
        return self.logic.any_of(options)

    def _is_true_for(self, node: Node, name: str) -> Formula:
        """Return the branches on which one of a step's inputs is given, and true."""
        return self._is_true(node.input_map[name]) if name in node.input_map else NEVER

    def _places_of_outputs(self, node: Node, places: Places) -> Places:
        if not node.signature.decoupled:
            return places
        logic, runs = self.logic, self.runs[node]
        streamed = [((*at, node.position), logic.all_of(when, runs)) for at, when in places.items()]
        skipped = [(at, logic.all_of(when, logic.negate(runs))) for at, when in places.items()]
        return self._merge(streamed + skipped)

    def _join(self, one: Places, other: Places, met: set[frozenset[int]]) -> Places:
        """Return, for each branch, the deeper of two nestings of streams.

        Streams of which neither is inside the other are added to `met`.
        """
        joined = []
        for (ours, our_when), (theirs, their_when) in product(one.items(), other.items()):
            if (when := self.logic.all_of(our_when, their_when)) != NEVER:
                if pairs := [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]:
                    met.add(frozenset(pairs[0]))
                joined.append((max(ours, theirs, key=len), when))
        return self._merge(joined)

    def _merge(self, options: Iterable[tuple[Streams, Formula]]) -> Places:
        whens = defaultdict(list)
        for streams, when in options:
            if when != NEVER:
                whens[streams].append(when)
        return {streams: self.logic.any_of(each) for streams, each in whens.items()}


def sometimes_unset(nodes: Sequence[Node]) -> set[str]:
    """Name the tensors that some branch leaves unset."""
    branches = Branches(nodes)
    return {tensor for tensor in producers(nodes) if branches.is_set(tensor) != ALWAYS}


def _output_for(node: Node, tensor: str) -> str:
    return next(name for name, target in node.output_map.items() if target == tensor)
