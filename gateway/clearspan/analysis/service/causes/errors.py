"""Finds failures that go on, and what the failed requests share that the others lack."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .... import wording
from ....storage.history.samples import Sample
from ....storage.history.summaries import input_key
from ..shifts import MIN_GROUP, is_more_common
from ..traffic import Calls, pick, since
from . import evidence
from .base import Case, Cause

_MIN_FAILURES = 5
# Rarer failures count only if they have something in common.
_MIN_SHARE = 0.03
_MIN_SHARE_WITH_TRAIT = 0.005
# Clients cancel streams in the ordinary course of things, so only a flood of that is a fault.
_MIN_CANCELLED_SHARE = 0.5
_MIN_RECALL = 0.8
# Failures have stopped once this many of them are overdue.
_MISSED_TURNS = 8
_MAX_CODES = 3
_MAX_TRAITS = 2
_EARLIER_SUCCESSES = 500


class _Trait(NamedTuple):
    """Something that is true of a request. `phrase` follows the words "all of them"."""

    field: str
    value: str
    phrase: str
    advice: str


def find_errors(case: Case) -> Iterator[Cause]:
    failed = case.traffic.in_window(case.traffic.failed[case.traffic.model])
    codes = np.array([sample.code for sample in failed.sample], object)
    for code, count in Counter(codes).most_common(_MAX_CODES):
        if count >= _MIN_FAILURES and (cause := _cause(case, code, pick(failed, codes == code))):
            yield cause


def _cause(case: Case, code: str, failures: Calls) -> Cause | None:
    traffic = case.traffic
    onset_ns, last_ns = failures.wall_ns[[0, -1]]
    everyone = np.concatenate([traffic.requests, traffic.failed[traffic.model]]).view(np.recarray)
    meanwhile = since(everyone, onset_ns)
    afterwards = meanwhile.weight[meanwhile.wall_ns > last_ns].sum()
    if afterwards > _MISSED_TURNS * (meanwhile.weight.sum() - afterwards) / len(failures):
        return None
    share = float(failures.weight.sum() / meanwhile.weight.sum())
    first = int(np.searchsorted(traffic.requests.wall_ns, min(onset_ns, traffic.since_ns)))
    successes = pick(traffic.requests, slice(max(0, first - _EARLIER_SUCCESSES), None))
    traits = _shared_traits(failures, successes, since(successes, onset_ns))
    is_cancellation = failures.sample[-1].is_cancelled
    least = _MIN_SHARE_WITH_TRAIT if traits else _MIN_SHARE
    if share < (_MIN_CANCELLED_SHARE if is_cancellation else least):
        return None
    blamed = Counter(sample.blamed for sample in failures.sample).most_common(1)[0][0]
    model = blamed or traffic.model
    ending = "are cancelled" if is_cancellation else f"fail with `{code}` in `{model}`"
    message = f"{wording.percent(share)} of the requests {ending}"
    if traits:
        quantity = "all" if all(recall == 1 for _, recall in traits) else "most"
        message += f"; {quantity} of them " + " and ".join(trait.phrase for trait, _ in traits)
    hint = f"`clearspan why {failures.sample[-1].span_id}` explains one of them"
    hint = f"{traits[0][0].advice}; {hint}" if traits else hint
    cause = Cause("errors", model, message, hint, failures, failures, error_share=share)
    cause.evidence.append(
        f"about {wording.counted(round(failures.weight.sum()), 'request')} ended so in the window"
    )
    cause.context = {"code": code, "shared": {trait.field: trait.value for trait, _ in traits}}
    return cause


def _shared_traits(
    failures: Calls, successes: Calls, meanwhile: Calls
) -> list[tuple[_Trait, float]]:
    """Return what most failures have and few successes do, with the share of failures that have it.

    Of several traits, the one that the fewest successes have comes first.
    """
    of_failures, of_successes, of_meanwhile = (
        [set(_traits_of(*row)) for row in zip(calls.sample, calls.server, strict=True)]
        for calls in (failures, successes, meanwhile)
    )
    found = []
    for trait, count in Counter(trait for traits in of_failures for trait in traits).items():
        # A version is compared with earlier ones. The rest may differ only because time has passed.
        is_timely = trait.field != "version" and len(of_meanwhile) >= MIN_GROUP
        has = _having(trait, of_meanwhile if is_timely else of_successes)
        if count >= _MIN_RECALL * len(failures) and is_more_common(
            _having(trait, of_failures), has
        ):
            found.append((has.mean(), trait, count / len(failures)))
    if not any(trait.field == "input" for _, trait, _ in found):
        found += _large_inputs(failures, meanwhile)
    found.sort(key=lambda entry: entry[:2])
    best_of_field = {trait.field: (trait, recall) for _, trait, recall in reversed(found)}
    ranked = [(trait, recall) for _, trait, recall in found]
    return [pair for pair in ranked if pair in best_of_field.values()][:_MAX_TRAITS]


def _having(trait: _Trait, rows: list[set[_Trait]]) -> Any:
    return np.array([trait in traits for traits in rows], bool)


def _traits_of(sample: Sample, server: str) -> Iterator[_Trait]:
    yield _Trait("server", server, f"reached server {server}", f"look at {server}")
    if client := sample.client:
        advice = f"look at what `{client}` sends"
        yield _Trait("client", client, f"come from client `{client}`", advice)
    for fact in sample.steps[0].inputs if sample.steps else ():
        name, key = fact[0], input_key(fact)
        advice = "make the model take that input, or have callers stop sending it"
        yield _Trait("input", f"{name} {key}", f"have `{name}` as {key}", advice)
    for step in sample.steps:
        for model, version, digest in ((step.model, step.version, step.digest), *step.served_by):
            phrase = f"ran on `{model}` version {version}" + (f" (hash {digest})" if digest else "")
            yield _Trait("version", f"{model} {version}", phrase, f"roll `{model}` back")
        if instance := step.instance:
            advice = f"look at the device and the state of {instance}"
            yield _Trait("instance", instance, f"ran on instance {instance}", advice)


def _large_inputs(failures: Calls, successes: Calls) -> list[tuple[float, _Trait, float]]:
    """Find a size above which requests fail, whatever their exact shapes."""
    least = failures["size"].min()
    is_large = successes["size"] >= least
    if not least or not is_more_common(failures["size"] >= least, is_large):
        return []
    smallest = failures.step[failures["size"].argmin()]
    name = evidence.most_grown_input(evidence.typical_step(successes), smallest)
    size = evidence.tensor_of(smallest, name)
    advice = "make the model take that size, or have callers split or limit their input"
    trait = _Trait("input", f"{name} >= {size}", f"have `{name}` as {size} or larger", advice)
    return [(is_large.mean(), trait, 1.0)]
