"""Random ensembles, and an evaluator of them that has no queues, scopes or walks."""

import random
from dataclasses import dataclass
from itertools import zip_longest

from .repository import ensemble, inp, out, step

TENSORS = "".join([inp("A", "INT32", [1]), inp("B", "INT32", [1])]) + "".join(
    [out("X", "INT32", [1]), out("Y", "INT32", [1])]
)


class Mix:
    name, streams = "mix", False

    def run(self, a, b, _wanted):
        return [{"X": (3 * a + b + 1) % 9973, "Y": (a * b + 7) % 9973}]


class Fan:
    name, streams = "fan", True

    def run(self, a, b, _wanted):
        indices = range((a + b) % 7 % 4)
        return [{"X": (a + 11 * i) % 9973, "Y": b * (i + 2) % 9973} for i in indices]


@dataclass(eq=False)
class Step:
    model: object
    reads: tuple
    writes: dict
    above: tuple  # the streaming steps that its inputs descend from


class Graph:
    """Its inputs are A and B and its outputs X and Y, so it can be a step of a later graph."""

    def __init__(self, name, rng, nestable):
        self.name, self.steps = name, []
        self.chains = {"A": (), "B": ()}  # the streaming steps above each tensor
        while len(self.steps) < rng.randint(1, 7) or len(self.chains) < 4:
            self._add_step(rng, rng.choice([Mix(), Mix(), Fan(), Fan(), *nestable[-1:]]))
        made = list(self.chains)[2:]
        first = rng.choice(made[-2:])
        self.outputs = {"X": first, "Y": rng.choice([name for name in made if name != first])}
        self.limit = rng.choice([0, 0, 1, 2])
        self.streams = any(each.model.streams for each in self.steps)
        self.depth = max(sum(map(_depth, chain)) for chain in self.chains.values())
        self.answers_in_full = _nested(*(self.chains[name] for name in self.outputs.values()))

    def _add_step(self, rng, model):
        reads = rng.choice(list(self.chains)[-4:]), rng.choice(list(self.chains))
        above = max((self.chains[name] for name in reads), key=len)
        writes = {output: f"{output.lower()}{len(self.steps)}" for output in "XY"}
        new = Step(model, reads, writes, above)
        if _nested(*(self.chains[name] for name in reads)) and sum(map(_depth, (*above, new))) <= 3:
            self.steps.append(new)
            self.chains |= dict.fromkeys(writes.values(), (*above, new) if model.streams else above)

    def config(self, rng):
        renamed = {tensor: output for output, tensor in self.outputs.items()}
        steps = [
            step(
                each.model.name,
                {key: renamed.get(name, name) for key, name in zip("AB", each.reads, strict=True)},
                {key: renamed.get(name, name) for key, name in each.writes.items()},
            )
            for each in rng.sample(self.steps, len(self.steps))
        ]
        return ensemble(self.name, TENSORS, f"max_inflight_requests: {self.limit}\n", *steps)

    def run(self, a, b, wanted):
        used = {self.outputs[output] for output in wanted}
        needed = []
        for each in reversed(self.steps):
            if used & set(each.writes.values()):
                needed.insert(0, each)
                used |= set(each.reads)

        def call(each, values):
            asked = [output for output, name in each.writes.items() if name in used]
            responses = each.model.run(*(values[name] for name in each.reads), asked)
            return [{each.writes[output]: row[output] for output in asked} for row in responses]

        def rows(chain, values):
            here = [each for each in needed if each.above == chain]
            for each in here:
                if not each.model.streams:
                    values = values | call(each, values)[0]
            own = {
                output: values[self.outputs[output]]
                for output in wanted
                if self.chains[self.outputs[output]] == chain
            }
            streams = [
                [row for made in call(each, values) for row in rows((*chain, each), values | made)]
                for each in here
                if each.model.streams
            ]
            paired = zip_longest(*streams, fillvalue={}) if streams else [()]
            return [own | {k: v for part in parts for k, v in part.items()} for parts in paired]

        return rows((), {"A": a, "B": b})


def _nested(one, other):
    return one[: len(other)] == other[: len(one)]


def _depth(each):
    return max(each.model.streams, getattr(each.model, "depth", 0))


def generate(count):
    """Return the same graphs every time, and their ensembles. Each may contain earlier ones."""
    rng, graphs = random.Random(20261225), []
    for number in range(count):
        small = [graph for graph in graphs if graph.answers_in_full and len(graph.steps) <= 3]
        graphs.append(Graph(f"graph{number}", rng, small))
    return graphs, [graph.config(rng) for graph in graphs]
