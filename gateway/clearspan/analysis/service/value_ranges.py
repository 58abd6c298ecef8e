"""Gives the ranges of a service's tensors, and finds those that jumped at a deploy.

A jump is evidence and not a cause: the deploy may as well have mended the values as broken them.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from clearspan_engines.protocol.values import ValueRange

from ...storage.history.summaries import Summary
from ...tracing.ranges import BuildRange, joined
from ...tracing.schema import Document

# Only the ranges nearest to a deploy are compared, so that slow drift is not blamed on it.
_NEAREST = 3
# An end must move by this share of the range's width, and by this many times its usual variation.
_MIN_SHARE_OF_WIDTH = 0.4
_MIN_SPREADS = 4
# Calls may differ so widely that no shift stands out. A change of scale this large still does.
_MIN_SCALE_FACTOR = 30
_MIN_NON_FINITE_SHARE = 0.01
_MAX_JUMPS = 8

_Subject = tuple[str, str, str]


class ValueHistory:
    """The ranges in some summaries, oldest first for each tensor."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        # A step's ranges are in the summaries of every ensemble that called it.
        ranges = {each for summary in summaries for each in summary.counts.ranges}
        self._of_tensor: dict[_Subject, list[BuildRange]] = defaultdict(list)
        for each in sorted(ranges, key=lambda each: (each.subject, each.last_ns)):
            self._of_tensor[each.subject].append(each)
        self._calls = {pair for summary in summaries for pair in summary.counts.parents.items()}

    def latest(self, models: Container[str], since_ns: int) -> list[Document]:
        """Describe the latest range of each tensor of these models, if it is recent enough."""
        return [
            {"model": model, "version": last.version, "side": side, "tensor": tensor}
            | _figures(last.values)
            for (model, side, tensor), (*_, last) in self._of_tensor.items()
            if model in models and last.last_ns >= since_ns
        ]

    def jumps(self, changes: Iterable[Document]) -> list[Document]:
        """Describe the latest jumps at these changes, which `change_documents` has made."""
        found = []
        deploys = [change for change in changes if change["changed"]]
        for deploy in deploys:
            for before, after in self._around(deploy, deploys):
                old, new = joined(before[-_NEAREST:]), joined(after[:_NEAREST])
                if is_jump(old.values, new.values):
                    found.append(_jump_document(deploy, old, new))
        return found[-_MAX_JUMPS:]

    def _around(
        self, deploy: Document, deploys: Sequence[Document]
    ) -> Iterator[tuple[list[BuildRange], list[BuildRange]]]:
        """Yield the ranges before and after a deploy, for each tensor that it may have changed."""
        for (model, side, _), ranges in self._of_tensor.items():
            if model == deploy["model"]:
                before, after = _of_old_and_new_build(deploy, ranges)
            elif side == "input" and (model, deploy["model"]) in self._calls:
                # An ensemble has no tensors of its own, but it decides what its steps are given.
                before, after = _between_deploys(deploy, deploys, ranges)
            else:
                continue
            if before and after:
                yield before, after


def _of_old_and_new_build(
    deploy: Document, ranges: Sequence[BuildRange]
) -> tuple[list[BuildRange], list[BuildRange]]:
    at_ns, build = deploy["time_ns"], (deploy["version"], deploy["hash"])
    keeps_version = "version" not in deploy["changed"]
    earlier = [
        each
        for each in ranges
        if each.first_ns < at_ns
        and each.build != build
        and (each.version == deploy["version"]) == keeps_version
    ]
    before = [each for each in earlier if each.build == earlier[-1].build]
    return before, [each for each in ranges if each.last_ns >= at_ns and each.build == build]


def _between_deploys(
    deploy: Document, deploys: Sequence[Document], ranges: Sequence[BuildRange]
) -> tuple[list[BuildRange], list[BuildRange]]:
    """Split ranges by time, and leave out those that another deploy may have changed."""
    at_ns = deploy["time_ns"]
    times_ns = [other["time_ns"] for other in deploys]
    start_ns = max((ns for ns in times_ns if ns < at_ns), default=0)
    end_ns = min((ns for ns in times_ns if ns > at_ns), default=ranges[-1].last_ns)
    before = [each for each in ranges if start_ns <= each.first_ns and each.last_ns <= at_ns]
    return before, [each for each in ranges if at_ns <= each.first_ns and each.last_ns <= end_ns]


def is_jump(old: ValueRange, new: ValueRange) -> bool:
    if not old.non_finite_share and new.non_finite_share >= _MIN_NON_FINITE_SHARE:
        return True
    smaller, larger = sorted(max(abs(each.low), abs(each.high)) for each in (old, new))
    if smaller and larger >= _MIN_SCALE_FACTOR * smaller:
        return True
    moved = max(abs(new.low - old.low), abs(new.high - old.high), abs(new.mean - old.mean))
    # A tensor that holds one value throughout has no width, so its size stands in for that.
    width = max(old.high - old.low, new.high - new.low) or larger
    return moved > max(_MIN_SHARE_OF_WIDTH * width, _MIN_SPREADS * max(old.spread, new.spread))


def _jump_document(deploy: Document, old: BuildRange, new: BuildRange) -> Document:
    return {
        "model": new.model,
        "side": new.values.side,
        "tensor": new.values.tensor,
        "before": _figures(old.values),
        "after": _figures(new.values),
        "deploy": deploy,
    }


def _figures(values: ValueRange) -> Document:
    names = ("calls", "low", "high", "mean", "non_finite_share")
    return {name: getattr(values, name) for name in names}
