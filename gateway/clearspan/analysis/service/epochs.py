"""Splits a model's calls by the version, code and config that served them."""

from typing import NamedTuple

import numpy as np

from .traffic import Calls, pick

# A build has stopped serving if the gap after its last call is this many times its usual gap.
_GAP_FACTOR = 10


class Epoch(NamedTuple):
    """An unbroken stretch of calls to one build of a model. Several may serve side by side."""

    calls: Calls
    is_serving: bool


def epochs_of(calls: Calls) -> list[Epoch]:
    """List the epochs in the order in which they began."""
    found = []
    for build in dict.fromkeys(calls.build):
        rows = np.flatnonzero(calls.build == build)
        gaps = np.diff(rows)
        # The few gaps between a build's epochs would distort the mean of the rest.
        usual_gap = np.minimum(gaps, np.quantile(gaps, 0.9)).mean() if len(gaps) else 1
        longest_gap = _GAP_FACTOR * usual_gap
        for stretch in np.split(rows, 1 + np.flatnonzero(gaps > longest_gap)):
            epoch = Epoch(pick(calls, stretch), len(calls) - stretch[-1] <= longest_gap)
            # Of the builds that were there from the start, the lower version is the older.
            version = calls.step[stretch[0]].version
            began = stretch[0] if stretch[0] > longest_gap or not epoch.is_serving else 0
            found.append(((began, epoch.is_serving, len(version), version), epoch))
    return [epoch for _, epoch in sorted(found, key=lambda pair: pair[0])]


def of_serving_build(calls: Calls) -> Calls:
    """Return the calls of the build that has served the most of the latest ones."""
    serving = [epoch.calls for epoch in epochs_of(calls) if epoch.is_serving]
    return max(serving, key=len, default=calls)
