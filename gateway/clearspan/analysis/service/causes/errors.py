"""Finds failures that go on, and says what the failed requests share."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from clearspan_engines.findings.finding import name_list

from .... import wording
from ..shifts import MIN_SIGMAS
from ..traffic import Calls, pick, since
from .base import Cause, Inquiry
from .traits import shared_traits

_MIN_FAILURES = 5
# Rarer failures count only if they have something in common.
_MIN_SHARE = 0.03
_MIN_SHARE_WITH_TRAIT = 0.005
# Clients cancel streams in the ordinary course of things, so only a flood of that is a fault.
_MIN_CANCELLED_SHARE = 0.5
# Failures have stopped if the gap after the last is this many times their usual gap.
_GAP_FACTOR = 8
_MAX_CODES = 3
_EARLIER_SUCCESSES = 500


def find_errors(inquiry: Inquiry) -> Iterator[Cause]:
    traffic = inquiry.traffic
    failed = traffic.in_window(traffic.failed[traffic.model])
    successes = pick(
        traffic.requests, np.array([not s.code for s in traffic.requests.sample], bool)
    )
    everyone = np.concatenate([traffic.in_window(successes), failed]).view(np.recarray)
    everyone = pick(everyone, everyone.wall_ns.argsort())
    codes = np.array([sample.code for sample in failed.sample], object)

    def cause_among(chosen: Any) -> Cause | None:
        failures = _at_present_rate(pick(failed, chosen), everyone)
        # Clients that give up on a slow service are a symptom of the cause that has been found.
        if len(failures) < _MIN_FAILURES or (failures.sample[0].is_cancelled and inquiry.causes):
            return None
        return _cause(inquiry, failures, successes, since(everyone, failures.wall_ns[0]))

    for code, _ in Counter(codes).most_common(_MAX_CODES):
        if cause := cause_among(codes == code):
            yield cause
    # Failures that are too few under each code may be enough together.
    errors = np.array([not sample.is_cancelled for sample in failed.sample], bool)
    is_reported = any(cause.kind == "errors" for cause in inquiry.causes)
    if not is_reported and len(set(codes[errors])) > 1 and (cause := cause_among(errors)):
        yield cause


def _at_present_rate(failures: Calls, everyone: Calls) -> Calls:
    """Return the failures since their rate last changed, so that no stray one dilutes an outage."""
    # Time is measured in requests, and so the rate is the share that fails.
    clock = everyone.weight.cumsum()
    times, end = clock[np.searchsorted(everyone.wall_ns, failures.wall_ns)], clock[-1] + 1

    def log_likelihood(count: Any, length: Any) -> Any:
        return count * np.log(count / np.maximum(1, length))

    while (count := len(times)) > 1:
        before, weights = np.arange(1, count), failures.weight[-count:]
        # A row that stands for many failures is a long stretch of the clock, and not a rare event.
        lengths = np.diff([*times, end]) / weights
        elapsed = lengths.cumsum()[:-1]
        apart = log_likelihood(before, elapsed) + log_likelihood(
            count - before, lengths.sum() - elapsed
        )
        gains = apart - log_likelihood(count, lengths.sum())
        if 2 * gains.max() < MIN_SIGMAS**2:
            break
        times = times[before[gains.argmax()] :]
    return pick(failures, slice(len(failures) - len(times), None))


def _cause(inquiry: Inquiry, failures: Calls, successes: Calls, meanwhile: Calls) -> Cause | None:
    onset_ns, last_ns = failures.wall_ns[[0, -1]]
    afterwards = meanwhile.weight[meanwhile.wall_ns > last_ns].sum()
    if afterwards > _GAP_FACTOR * (meanwhile.weight.sum() - afterwards) / len(failures):
        return None
    share = float(failures.weight.sum() / meanwhile.weight.sum())
    first = int(np.searchsorted(successes.wall_ns, inquiry.traffic.since_ns))
    successes = pick(successes, slice(max(0, first - _EARLIER_SUCCESSES), None))
    latest, failed = failures.sample[-1], inquiry.traffic.failed[inquiry.traffic.model]
    codes = [code for code, _ in Counter(s.code for s in failures.sample).most_common()]
    all_failures = pick(failed, np.array([s.code in codes for s in failed.sample], bool))
    shared = shared_traits(failures, all_failures, successes, since(successes, onset_ns))
    least = _MIN_SHARE_WITH_TRAIT if shared else _MIN_SHARE
    if share < (_MIN_CANCELLED_SHARE if latest.is_cancelled else least):
        return None
    blamed = Counter(sample.blamed for sample in failures.sample).most_common(1)[0][0]
    model = blamed or inquiry.traffic.model
    ending = f"fail with `{latest.code}` in `{model}`"
    if len(codes) > 1:
        ending = f"fail, with {name_list(codes)}"
    elif latest.is_cancelled or not latest.steps:
        ending = "are cancelled" if latest.is_cancelled else f"are refused with `{latest.code}`"
    message = f"{wording.percent(share)} of the requests {ending}"
    hint = f"`clearspan why {latest.span_id}` explains one of them"
    if shared:
        quantity = "all" if all(each.of_failures == 1 for each in shared) else "most"
        message += f"; {quantity} of them " + " and ".join(each.trait.phrase for each in shared)
        hint = f"{shared[0].trait.advice}; {hint}"
    cause = Cause("errors", model, message, hint, failures, failures, error_share=share)
    cause.evidence.append(
        f"that is about {wording.counted(round(failures.weight.sum()), 'request')}"
    )
    traits = {each.trait.field: each.trait.value for each in shared}
    cause.context = {"code": codes[0], "codes": codes, "shared": traits, "last_ns": int(last_ns)}
    return cause
