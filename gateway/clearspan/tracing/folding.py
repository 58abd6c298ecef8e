"""Keeps a record small however long its request runs: the first, the last and the odd ones stay."""

from collections import defaultdict

from clearspan_engines.contract.events import Event

from .records import Fold, Record, ResponseFact, Step

_ENDS = 16  # how many responses are kept at each end
_ODD = 8
_STEP_ENDS = 4  # likewise, for the repeats of a step
_FOLD_ABOVE = 64
_EVENT_ENDS = 128


def add_response(step: Step, fact: ResponseFact) -> None:
    responses = step.responses
    if responses and (gap_ns := fact.at_ns - responses[-1].at_ns) > step.longest_gap_ns:
        step.longest_gap_ns = gap_ns
    responses.append(fact)
    if len(responses) > 4 * _ENDS:
        odd = [response for response in responses[_ENDS:-_ENDS] if response.codes]
        responses[_ENDS:-_ENDS] = odd[:_ODD]


def add_event(owner: Step | Record, event: Event) -> None:
    if owner.events is None:
        owner.events = []
    events = owner.events
    events.append(event)
    if len(events) > 3 * _EVENT_ENDS:
        odd = [event for event in events[_EVENT_ENDS:-_EVENT_ENDS] if _is_odd(event)][: 4 * _ODD]
        if isinstance(owner, Step):
            owner.dropped_events += len(events) - 2 * _EVENT_ENDS - len(odd)
        events[_EVENT_ENDS:-_EVENT_ENDS] = odd


def _is_odd(event: Event) -> bool:
    return event.name == "finding" or event.attributes.get("state") in ("failed", "leaked")


def add_child(parent: Step, child: Step) -> None:
    if parent.children is None:
        parent.children = [child]
        return
    parent.children.append(child)
    if len(parent.children) > (parent.fold_at or _FOLD_ABOVE):
        fold_children(parent)


def fold_children(parent: Step) -> None:
    """Sum up the middle of each series of repeats. Steps that are running stay."""
    children = parent.children or []
    series: dict[tuple[str, int], list[Step]] = defaultdict(list)
    for child in children:
        series[child.model, child.origin.position if child.origin else -1].append(child)
    folds = {(fold.model, fold.position): fold for fold in parent.folds or ()}
    dropped: set[int] = set()
    for key, repeats in series.items():
        middle = [step for step in repeats[_STEP_ENDS:-_STEP_ENDS] if step.end_ns]
        if not middle:
            continue
        kept = [step for step in middle if step.flagged][:_ODD]
        kept.append(max(middle, key=lambda step: step.end_ns - step.start_ns))
        kept_ids = {id(step) for step in kept}
        for step in middle:
            if id(step) not in kept_ids:
                dropped.add(id(step))
                fold = folds.get(key) or folds.setdefault(key, Fold(*key))
                fold.count += 1
                fold.failed += bool(step.error)
                fold.total_ns += step.end_ns - step.start_ns
                fold.longest_ns = max(fold.longest_ns, step.end_ns - step.start_ns)
    parent.children = [child for child in children if id(child) not in dropped]
    parent.folds = list(folds.values()) or None
    # Doubling keeps the cost per step constant even if few could be folded.
    parent.fold_at = max(_FOLD_ABOVE, 2 * len(parent.children))
