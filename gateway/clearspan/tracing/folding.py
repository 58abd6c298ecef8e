"""Keeps a record small however long its request runs.

A long series of responses, events or repeated steps is *folded*: its first and last items stay,
with a few notable ones from the middle, such as failures. The rest are only counted.
"""

from collections import defaultdict

from msgspec.structs import replace

from clearspan_engines.protocol.events import Event

from .records import Fold, Record, ResponseFact, Skip, Step
from .token_totals import add_totals, totals_within

_RESPONSE_ENDS = 16  # This many responses are kept at each end of a stream.
_MAX_NOTABLE = 8
_STEP_ENDS = 4  # This many repeats of a step are kept at each end.
_FOLD_ABOVE = 64
_EVENT_ENDS = 128
# Streams within streams multiply the bounds above, so a record's JSON has a rough limit too.
_MAX_RECORD_BYTES = 300_000


def add_response(step: Step, fact: ResponseFact) -> None:
    """Append a response to a step, and fold the responses if there are too many."""
    responses = step.responses
    if responses and (gap_ns := fact.at_ns - responses[-1].at_ns) > step.longest_gap_ns:
        step.longest_gap_ns = gap_ns
    responses.append(fact)
    if len(responses) > 4 * _RESPONSE_ENDS:
        _fold_responses(responses, _RESPONSE_ENDS)


def _fold_responses(responses: list[ResponseFact], ends: int) -> None:
    notable = [response for response in responses[ends:-ends] if response.codes]
    responses[ends:-ends] = notable[:_MAX_NOTABLE]


def add_event(owner: Step | Record, event: Event) -> None:
    """Append an event, and fold the events if there are too many."""
    if owner.events is None:
        owner.events = []
    owner.events.append(event)
    if len(owner.events) > 3 * _EVENT_ENDS:
        _fold_events(owner, _EVENT_ENDS)


def set_profile(step: Step, profile: Event) -> None:
    """Give a step its profile. Profiles are cumulative, so only the longest is kept."""
    events = step.events or []
    for position, event in enumerate(events):
        if event.name == "profile":
            if profile.attributes["wall_ns"] >= event.attributes["wall_ns"]:
                events[position] = profile
            return
    add_event(step, profile)


def _fold_profile(step: Step, count: int) -> None:
    """Keep only the hottest stacks of a step's profile."""
    for event in step.events or ():
        if event.name == "profile":
            # Stacks come hottest first, and frames in the order in which the stacks use them.
            stacks = event.attributes["stacks"][:count]
            used = max((index + 1 for stack in stacks for index in stack["frames"]), default=0)
            kept = {"stacks": stacks, "frames": event.attributes["frames"][:used]}
            # The members of a batch share the event, so it must not be changed in place.
            set_profile(step, replace(event, attributes=event.attributes | kept))


def _fold_events(owner: Step | Record, ends: int) -> None:
    events = owner.events or []
    before = len(events)
    middle = events[ends:-ends]
    profiles = [event for event in middle if event.name == "profile"]
    events[ends:-ends] = profiles + list(filter(_is_notable, middle))[: 4 * _MAX_NOTABLE]
    if isinstance(owner, Step):
        owner.dropped_events += before - len(events)


def _is_notable(event: Event) -> bool:
    facts = event.attributes
    return event.name == "finding" or "error" in facts or facts.get("state") in ("failed", "leaked")


def add_skip(ensemble: Step, skip: Skip) -> None:
    """Note that an ensemble skipped a step. Along a stream, the repeats are only counted."""
    if ensemble.skips is None:
        ensemble.skips = []
    for known in ensemble.skips:
        if (known.position, known.reason, known.gate) == (skip.position, skip.reason, skip.gate):
            known.count += 1
            return
    ensemble.skips.append(skip)


def add_child(parent: Step, child: Step) -> None:
    """Append a step below another, and fold the children if there are too many."""
    if parent.children is None:
        parent.children = [child]
        return
    parent.children.append(child)
    if len(parent.children) > (parent.fold_at or _FOLD_ABOVE):
        fold_children(parent)


def fold_children(parent: Step, ends: int = _STEP_ENDS) -> None:
    """Sum up the middle of each series of repeats. Steps that are running stay."""
    children = parent.children or []
    series: dict[tuple[str, int], list[Step]] = defaultdict(list)
    for child in children:
        series[child.model, child.origin.position if child.origin else -1].append(child)
    folds = {(fold.model, fold.position): fold for fold in parent.folds or ()}
    dropped: set[int] = set()
    for key, repeats in series.items():
        middle = [step for step in repeats[ends:-ends] if step.end_ns]
        if not middle:
            continue
        kept = [step for step in middle if step.flagged][: 2 * ends]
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
                if step.tokens or step.served_tokens or step.children:
                    fold.tokens = add_totals([fold.tokens, totals_within(step)])
    parent.children = [child for child in children if id(child) not in dropped]
    parent.folds = list(folds.values()) or None
    # Doubling keeps the cost per step constant even if few could be folded.
    parent.fold_at = max(_FOLD_ABOVE, 2 * len(parent.children))


def shrink(record: Record) -> None:
    """Fold a finished record harder and harder, for as long as it is too large."""
    for ends in (64, 16, 8, 4, 2, 1):
        if sum(map(_document_bytes, record.walk())) <= _MAX_RECORD_BYTES:
            return
        # The walk reaches a step's children after they have been folded.
        for step in record.walk():
            _fold_responses(step.responses, min(ends, _RESPONSE_ENDS))
            _fold_events(step, ends)
            _fold_profile(step, ends)
            if step.children:
                fold_children(step, min(ends, _STEP_ENDS))


def _document_bytes(step: Step) -> int:
    """Estimate the size of a step's JSON, without its children."""
    size = 2000 + 200 * len(step.inputs) + (2 * len(step.batch.members) if step.batch else 0)
    size += 200 * len(step.skips or ())
    for response in step.responses:
        size += 120 + 100 * len(response.outputs)
    for event in step.events or ():
        size += 250 + len(str(event.attributes))
    return size
