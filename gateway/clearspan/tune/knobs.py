"""The settings that tune may change, and plans, which give them for every model of a pipeline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Knobs:
    """One model's settings, as the server reads them once defaults are filled in."""

    instances: int = 1  # This is the `count` of the first instance group that takes requests.
    dynamic_batching: bool = False
    max_batch_size: int = 0
    preferred_batch_size: tuple[int, ...] = ()  # This is empty if only full batches are preferred.
    queue_delay_us: int = 0
    threads: int = 0  # With 0, the server divides the cores among the instances.


@dataclass(frozen=True)
class TunableModel:
    """A model whose config may be edited: its present knobs, and what limits their changes."""

    name: str
    knobs: Knobs
    has_sequences: bool = False
    is_decoupled: bool = False
    needs_batcher: bool = False  # Its batcher also pads, or keeps priorities, an order or limits.
    thread_parameter: str = ""  # This is empty if the model has no thread count to set.
    instance_group: int = 0  # This is the index of the group that `knobs.instances` describes.
    # This is the config's message that holds the queue delay and the preferred batch sizes.
    batcher_path: tuple[str, ...] = ("dynamic_batching",)


class KnobEdit(NamedTuple):
    """One knob of one model."""

    model: str
    knob: str


@dataclass(frozen=True)
class KnobPlan:
    """The knobs of every tunable model. Equal plans have equal hashes."""

    entries: tuple[tuple[str, Knobs], ...]

    @classmethod
    def of(cls, knobs: Mapping[str, Knobs]) -> "KnobPlan":
        return cls(tuple(sorted(knobs.items())))

    def __getitem__(self, model: str) -> Knobs:
        return dict(self.entries)[model]

    def changed(self, model: str, **values: Any) -> "KnobPlan":
        before = self[model]
        knobs = replace(before, **values)
        if before.dynamic_batching and not knobs.dynamic_batching:  # The batcher's fields go too.
            knobs = replace(knobs, preferred_batch_size=(), queue_delay_us=0)
        return KnobPlan.of(dict(self.entries) | {model: knobs})

    def edits_from(self, original: "KnobPlan") -> Iterator[KnobEdit]:
        """Yield the knobs that differ. Those that vanish with a batcher are part of that edit."""
        for model, knobs in self.entries:
            before = original[model]
            if before.dynamic_batching and not knobs.dynamic_batching:
                before = original.changed(model, dynamic_batching=False)[model]
                yield KnobEdit(model, "dynamic_batching")
            for knob, value in vars(knobs).items():
                if value != getattr(before, knob):
                    yield KnobEdit(model, knob)

    def without(self, edit: KnobEdit, original: "KnobPlan") -> "KnobPlan":
        """Undo one edit, and with it those that mean nothing on their own."""
        undone = [edit.knob]
        if edit.knob == "dynamic_batching":
            undone += ["max_batch_size", "preferred_batch_size", "queue_delay_us"]
        elif edit.knob == "max_batch_size":
            undone.append("preferred_batch_size")  # It may not exceed the maximum.
        before = original[edit.model]
        return self.changed(edit.model, **{knob: getattr(before, knob) for knob in undone})

    def describe(self, other: "KnobPlan") -> str:
        """Say how this plan differs from another, as in "embed: instances 1 to 4"."""
        by_model: dict[str, list[str]] = {}
        for model, knob in self.edits_from(other):
            words = describe_change(knob, getattr(other[model], knob), getattr(self[model], knob))
            by_model.setdefault(model, []).append(words)
        return "; ".join(f"{model}: {', '.join(words)}" for model, words in by_model.items())


def describe_change(knob: str, before: Any, after: Any) -> str:
    if knob == "dynamic_batching":
        return f"dynamic batching {'on' if after else 'off'}"
    if knob == "queue_delay_us":
        return f"queue delay {before / 1000:g} ms to {after / 1000:g} ms"
    if knob == "preferred_batch_size":
        return f"preferred_batch_size {list(after)}" if after else "no preferred_batch_size"
    return f"{knob} {before or 'default'} to {after or 'default'}"
