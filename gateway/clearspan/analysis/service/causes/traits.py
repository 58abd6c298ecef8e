"""Finds what failed requests share that successful ones lack."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....storage.history.samples import Sample
from ....storage.history.summaries import input_key
from ..shifts import MIN_GROUP, is_more_common
from ..traffic import Calls
from . import evidence

_MIN_RECALL = 0.8
_MIN_MISSING_FAILURES = 15
_MAX_TRAITS = 2
_MAX_SHAPES = 4
_MIN_FAILURES_OF_SHAPE = 3


class Trait(NamedTuple):
    """Something that is true of a request. `phrase` follows the words "all of them"."""

    field: str
    value: str
    phrase: str
    advice: str


class SharedTrait(NamedTuple):
    """A trait, and the shares of the failures and of the successes that have it."""

    trait: Trait
    of_failures: float
    of_successes: float


def shared_traits(
    failures: Calls, all_failures: Calls, successes: Calls, meanwhile: Calls
) -> list[SharedTrait]:
    """Return the best trait of each field, starting with the one that the fewest successes have.

    `all_failures` also has the earlier ones of the same code, whatever their rate was then.
    `meanwhile` has those of the `successes` that came after the first of the `failures`.
    """
    failed, succeeded, succeeded_meanwhile = map(_trait_sets, (failures, successes, meanwhile))
    # Clients and shapes change with time whatever fails, so they are compared over the same time.
    # A version is not, because it may have replaced the only one that worked.
    peers = succeeded_meanwhile if len(meanwhile) >= MIN_GROUP else succeeded
    counts = Counter(trait for traits in failed for trait in traits)
    ever_failed = _trait_sets(all_failures)
    failing_share = failures.weight.sum() / (failures.weight.sum() + meanwhile.weight.sum())

    def is_cleared(trait: Trait) -> bool:
        """Say whether a version succeeded for so long before it failed that it is not to blame."""
        if trait.field != "version":
            return False
        first_failure_ns = all_failures.wall_ns[_having({trait}, ever_failed)].min()
        served = _having({trait}, succeeded) & (successes.wall_ns < first_failure_ns)
        return bool(served.sum() * failing_share >= _MIN_MISSING_FAILURES)

    candidates = [
        (
            trait,
            _having({trait}, failed),
            _having({trait}, succeeded if trait.field == "version" else peers),
        )
        for trait, count in counts.items()
        if count >= _MIN_RECALL * len(failures) and not is_cleared(trait)
    ]
    if not any(is_more_common(*masks) for trait, *masks in candidates if trait.field == "input"):
        candidates += [*_size_limits(failures, meanwhile), *_shape_sets(counts, failed, peers)]
    found = [
        SharedTrait(trait, float(has.mean()), float(others.mean()))
        for trait, has, others in candidates
        if has.mean() >= _MIN_RECALL and is_more_common(has, others)
    ]
    # Of equally good traits, a new version is the likeliest cause.
    found.sort(key=lambda shared: (shared.of_successes, shared.trait.field != "version"))
    best = {shared.trait.field: shared for shared in reversed(found)}
    return [shared for shared in found if shared is best[shared.trait.field]][:_MAX_TRAITS]


def _trait_sets(calls: Calls) -> list[set[Trait]]:
    return [set(_traits_of(*row)) for row in zip(calls.sample, calls.server, strict=True)]


def _having(wanted: set[Trait], rows: list[set[Trait]]) -> Any:
    return np.array([not wanted.isdisjoint(traits) for traits in rows], bool)


def _traits_of(sample: Sample, server: str) -> Iterator[Trait]:
    yield Trait("server", server, f"reached server {server}", f"look at {server}")
    if client := sample.client:
        advice = f"look at what `{client}` sends"
        yield Trait("client", client, f"come from client `{client}`", advice)
    for fact in sample.steps[0].inputs if sample.steps else ():
        name, key = fact[0], input_key(fact)
        advice = "make the model take that input, or have callers stop sending it"
        yield Trait("input", f"{name} {key}", f"have `{name}` as {key}", advice)
    for step in sample.steps:
        for model, version, digest in ((step.model, step.version, step.digest), *step.served_by):
            phrase = f"ran on `{model}` version {version}" + (f" (hash {digest})" if digest else "")
            yield Trait("version", f"{model} {version}", phrase, f"roll `{model}` back")
        if instance := step.instance:
            advice = f"look at the device and the state of {instance}"
            yield Trait("instance", instance, f"ran on instance {instance}", advice)


def _size_limits(failures: Calls, successes: Calls) -> Iterator[tuple[Trait, Any, Any]]:
    """Propose that requests fail from some size up, or from some size down."""
    if not len(successes) or not all(step.inputs for step in failures.step):
        return
    usual = evidence.typical_step(successes)
    for sign, words in ((1, "or larger"), (-1, "or smaller")):
        edge = failures.step[(sign * failures["size"]).argmin()]
        name = evidence.most_grown_input(usual, edge) if sign > 0 else edge.inputs[0][0]
        sizes = f"{evidence.tensor_of(edge, name)} {words}"
        advice = "make the model take that size, or have callers keep to what it takes"
        trait = Trait("input", f"{name} {sizes}", f"have `{name}` as {sizes}", advice)
        has, others = (sign * (of["size"] - edge.input_bytes) >= 0 for of in (failures, successes))
        yield trait, has, others


def _shape_sets(
    counts: Counter[Trait], failed: list[set[Trait]], succeeded: list[set[Trait]]
) -> Iterator[tuple[Trait, Any, Any]]:
    """Propose that requests fail if an input has one of a few shapes."""
    by_input: dict[str, list[Trait]] = {}
    for trait, count in counts.most_common():
        if trait.field == "input" and count >= _MIN_FAILURES_OF_SHAPE:
            by_input.setdefault(trait.value.rpartition(" [")[0], []).append(trait)
    for name, traits in by_input.items():
        chosen = set(traits[:_MAX_SHAPES])
        shapes = " or ".join(sorted(trait.value.removeprefix(f"{name} ") for trait in chosen))
        trait = Trait("input", f"{name} {shapes}", f"have `{name}` as {shapes}", traits[0].advice)
        yield trait, _having(chosen, failed), _having(chosen, succeeded)
