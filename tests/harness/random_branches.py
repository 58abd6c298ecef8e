"""Random ensembles with conditions, and an evaluator of them that has no scopes or formulas.

The evaluator keeps a table for each tensor, from lineage to value, and joins tables step by step.
A lineage has a (step, index) pair for each stream above. None is the value of an unset tensor.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest

from .random_ensembles import Fan, Mix
from .repository import ensemble, inp, out, param, step

INPUTS = inp("A", "INT32", [1]) + inp("B", "INT32", [1]) + inp("F", "BOOL", [1])
OUTPUTS = out("X", "INT32", [1]) + out("Y", "INT32", [1]) + out("C", "BOOL", [1])
_MAX_STEPS = 8
_MAX_FLAGS = 8  # Each of these doubles the number of cases that `everything` tries.


@dataclass(frozen=True)
class Leaf:
    """`mix` or `fan` under a name of its own, with a BOOL output C. Its input B may be optional."""

    name: str
    streams: bool
    optional: tuple = ()

    def run(self, a, b):
        rows = (Fan() if self.streams else Mix()).run(a, 5 if b is None else b, "XY")
        return [row | {"C": row["X"] // 2 % 2} for row in rows]


LEAVES = [
    Leaf(f"{kind}{number}", kind == "fan", ("B",) if kind == "lenient" else ())
    for kind in ("mix", "lenient", "fan")
    for number in range(_MAX_STEPS)
]


@dataclass(eq=False)
class Step:
    model: object
    reads: dict
    writes: dict
    condition: tuple | None  # This is a tensor, and the value that it must have.

    @property
    def needs(self):
        return [*self.reads.values(), *(self.condition or ())[:1]]


@dataclass
class Outcome:
    """What happened in one run. The counters are by step, and `faults` has check's codes."""

    rows: list = field(default_factory=list)
    ran: Counter = field(default_factory=Counter)
    skipped: Counter = field(default_factory=Counter)
    faults: set = field(default_factory=set)
    pairs_streams: bool = False


class BranchingGraph:
    """Its wiring may be faulty. If it is sound, it can be a step of a later graph."""

    optional = ()

    def __init__(self, name, rng, nestable):
        self.name, self.steps = name, []
        self._numbers, self._flags, self._conditions = ["A", "B"], ["F"], {}
        size = rng.randint(2, _MAX_STEPS - 2)
        while len(self.steps) < size:
            self._add_branch(rng, nestable)
        made = self._numbers[2:]
        first = rng.choice(made[-2:])
        second = rng.choice([name for name in made if name != first])
        self.outputs = {"X": first, "Y": second, "C": rng.choice(self._flags[1:])}
        self.limit = rng.choice([0, 0, 1, 2])
        self.streams = any(each.model.streams for each in self.steps)

    def _add_branch(self, rng, nestable):
        """Add a step, and often another that makes the same tensors on the opposite condition."""
        condition = (rng.choice(self._flags), rng.random() < 0.5) if rng.random() < 0.7 else None
        writes = {output: f"{output.lower()}{len(self.steps)}" for output in "XYC"}
        self._add_step(rng, nestable, writes, condition)
        if condition and rng.random() < 0.65:
            other = (condition[0] if rng.random() < 0.75 else self._flags[-1], not condition[1])
            if rng.random() < 0.3:  # The other branch's last step has no condition of its own.
                middle = {"X": f"m{len(self.steps)}"}
                self._add_step(rng, nestable, middle, other)
                self._add_step(rng, nestable, writes, None, middle["X"])
            else:
                self._add_step(rng, nestable, writes, other)
        self._numbers += [writes["X"], writes["Y"]]
        self._flags.append(writes["C"])

    def _add_step(self, rng, nestable, writes, condition, first_input=None):
        kind = rng.choice(["mix", "mix", "lenient", "lenient", "fan", "fan", "graph", "graph"])
        pool = [leaf for leaf in LEAVES if leaf.name.startswith(kind)] or nestable[-3:]
        # A condition holds for all the steps of a model.
        free = [m for m in (*pool, *LEAVES) if self._conditions.get(m, condition) == condition]
        model = rng.choice(free[:2])
        self._conditions[model] = condition
        reads = {"A": first_input or rng.choice(self._numbers), "B": rng.choice(self._numbers[-4:])}
        if isinstance(model, BranchingGraph):
            reads["F"] = rng.choice(self._flags)
        self.steps.append(Step(model, reads, writes, condition))

    def config(self):
        """Return the ensemble, whose steps are in reverse so that their order cannot help."""
        renamed = {tensor: output for output, tensor in self.outputs.items()}

        def names(tensors):
            return {key: renamed.get(name, name) for key, name in tensors.items()}

        head = INPUTS + OUTPUTS
        for model, condition in self._conditions.items():
            if condition:
                tensor = renamed.get(condition[0], condition[0])
                head += param(f"CLEARSPAN_WHEN:{model.name}", "!" * (not condition[1]) + tensor)
        steps = [step(s.model.name, names(s.reads), names(s.writes)) for s in self.steps[::-1]]
        return ensemble(self.name, head, f"max_inflight_requests: {self.limit}\n", *steps)

    def run(self, inputs, wanted, answer=None, path=()):
        """Evaluate the steps behind `wanted`, or all if that is None.

        `answer` takes the path of steps to a leaf, and replaces what the leaf would respond.
        """
        used = {self.outputs[output] for output in wanted or "XYC"}
        needed = []
        for each in reversed(self.steps):
            if wanted is None or used & set(each.writes.values()):
                needed.insert(0, each)
                used |= set(each.needs)
        outcome, streams = Outcome(), defaultdict(list)
        made = defaultdict(list, {name: [{(): value}] for name, value in inputs.items()})

        def call(each, given):
            if isinstance(each.model, Leaf):
                return answer((*path, each)) if answer else each.model.run(given["A"], given["B"])
            asked = [output for output, name in each.writes.items() if name in used]
            inner = each.model.run(given, asked if wanted else None, answer, (*path, each))
            return inner.rows

        for each in needed:
            tables = [_either(made[name], outcome.faults) for name in each.needs]
            results = {}
            for lineage, values in _join(tables, outcome.faults).items():
                given = dict(zip(each.reads, values, strict=False))
                lacks = any(v is None and k not in each.model.optional for k, v in given.items())
                if lacks or (each.condition and values[-1] != each.condition[1]):
                    outcome.skipped[each] += 1
                    results[lineage] = {}
                    continue
                outcome.ran[each] += 1
                rows = call(each, given)
                if each.model.streams:
                    streams[lineage].append([(*lineage, (each, i)) for i in range(len(rows))])
                    results |= zip(streams[lineage][-1], rows, strict=True)
                else:
                    (results[lineage],) = rows
            for output, name in each.writes.items():
                made[name].append({at: row.get(output) for at, row in results.items()})
        if any(sum(map(_is_ever_set, tables)) > 1 for tables in made.values()):
            outcome.faults.add("ensemble_wiring")
        tables = {name: _either(made[self.outputs[name]], set()) for name in wanted or "XYC"}
        outcome.rows = _rows((), tables, streams)
        outcome.pairs_streams = any(len(each) > 1 for each in streams.values())
        return outcome

    def everything(self):
        """Run every combination of the BOOL tensors' values. Each stream has one response."""
        outcomes, untried = [], [{}]
        while untried:
            flags = untried.pop()

            def choose(key, flags=flags):
                if key not in flags:
                    untried.append(flags | {key: 1})
                return flags.setdefault(key, 0)

            def answer(path):
                return [{"X": 1, "Y": 1, "C": choose(path)}]

            outcomes.append(self.run({"A": 1, "B": 1, "F": choose("F")}, None, answer))
        return outcomes

    def leaf_count(self):
        models = (each.model for each in self.steps)
        return sum(1 if isinstance(model, Leaf) else model.leaf_count() for model in models)


def _is_ever_set(table):
    return any(value is not None for value in table.values())


def _join(tables, faults):
    """Combine the entries of several tables whose lineages are prefixes of one another."""
    joined = {(): ()}
    for table in tables:
        before, joined = joined, {}
        for ours, values in before.items():
            for theirs, value in table.items():
                forks = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
                if not forks:
                    joined[max(ours, theirs, key=len)] = (*values, value)
                elif forks[0][0][0] is not forks[0][1][0]:
                    faults.add("ensemble_streams")
    return joined


def _either(tables, faults):
    """Merge the tables of one tensor's makers. It is unset where all of them leave it."""
    unset = [{at: v for at, v in table.items() if v is None} for table in tables]
    merged = dict.fromkeys(_join(unset, faults if not any(map(_is_ever_set, tables)) else set()))
    return merged | {at: v for table in tables for at, v in table.items() if v is not None}


def _rows(lineage, tables, streams):
    own = {name: t[lineage] for name, t in tables.items() if t.get(lineage) is not None}
    below = [
        [row for child in children for row in _rows(child, tables, streams)]
        for children in streams.get(lineage, ())
    ]
    paired = zip_longest(*below, fillvalue={}) if below else [()]
    return [own | {k: v for part in parts for k, v in part.items()} for parts in paired]


def generate(count):
    """Return the same graphs every time, each with the outcome of every branch."""
    rng, graphs, nestable = random.Random(20270102), {}, []
    while len(graphs) < count:
        graph = BranchingGraph(f"graph{len(graphs)}", rng, nestable)
        if graph.leaf_count() > _MAX_FLAGS:
            continue
        outcomes = graphs[graph] = graph.everything()
        # Of two paired streams, one may end first. Its outputs are then missing, and not unset.
        if graph.leaf_count() <= 3 and not any(o.faults or o.pairs_streams for o in outcomes):
            nestable.append(graph)
    return graphs
