"""Fetches a model's captured requests, and groups those that must be sent together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START

from .. import wording
from ..storage.captures import Capture, CapturedCall
from .capture_source import CaptureSource, explain_no_captures, list_captures, read_capture
from .errors import ReplayError

# At most this many captures are fetched beyond the limit, to reach the starts of sequences.
_MAX_EARLIER = 2000


@dataclass(frozen=True)
class CapturedRequest:
    """One call of the model in question. It is the client's own call, or else one below it."""

    call: CapturedCall
    capture: Capture


# A case is one request, or the requests of one sequence in their order, from its start.
Case = tuple[CapturedRequest, ...]


@dataclass(frozen=True)
class CapturedTraffic:
    """The cases of one model, oldest first. `notes` tell the user what was left out."""

    model: str
    cases: list[Case]
    notes: list[str]

    def latest_calls(self) -> dict[str, CapturedCall]:
        """Map this model, and each one that it called, to its latest call.

        That call has the folder and the version that the server was using. It lacks its tensors
        if it has `kept_in`.
        """
        latest: dict[str, CapturedCall] = {}
        requests = (request for case in self.cases for request in case)
        for request in sorted(requests, key=lambda request: request.capture.wall_ns):
            for call in (request.call, *request.capture.calls_below(request.call)):
                known = latest.get(call.model)
                if not (call.kept_in and known and known.version == call.version):
                    latest[call.model] = call
        return latest

    @property
    def config_name(self) -> str:
        return self.cases[-1][-1].capture.config_name


def fetch_traffic(
    source: CaptureSource,
    model: str,
    limit: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> CapturedTraffic:
    """Fetch the latest `limit` captures of a model, and the earlier ones of their sequences.

    Raises ReplayError if none can be replayed.
    """
    summaries, mode = list_captures(source, model, limit)
    captures = []
    for done, summary in enumerate(reversed(summaries), 1):
        if capture := read_capture(source, summary.span_id):
            captures.append(capture)
        on_progress(done, len(summaries))
    if not captures:
        raise ReplayError(explain_no_captures(source, model, mode))
    cases, left_out = group_cases(requests_of(with_predecessors(source, captures, model), model))
    gap = "an earlier request of the same sequence was not captured"
    if not cases:
        raise ReplayError(
            f"No captured request to `{model}` can be replayed: for each, {gap}. Start the server "
            "with `--capture all`, or a share such as `--capture 5%`, and send it whole sequences."
        )
    notes = [f"left out {wording.counted(left_out, 'request')}: {gap}"] if left_out else []
    return CapturedTraffic(model, cases, notes)


def with_predecessors(source: CaptureSource, captures: list[Capture], model: str) -> list[Capture]:
    """Put the earlier requests of the captures' sequences before them, as far as they were kept."""
    seen = {capture.span_id for capture in captures}
    earlier: list[Capture] = []
    unfollowed = list(captures)
    while unfollowed and len(earlier) < _MAX_EARLIER:
        for request in requests_of([unfollowed.pop()], model):
            span_id = request.call.sequence.previous if request.call.sequence else ""
            if span_id and span_id not in seen:
                seen.add(span_id)
                if capture := read_capture(source, span_id):
                    earlier.append(capture)
                    unfollowed.append(capture)
    return [*sorted(earlier, key=lambda capture: capture.wall_ns), *captures]


def requests_of(captures: Iterable[Capture], model: str) -> Iterator[CapturedRequest]:
    """Yield the calls of a model, except those that it led to itself."""
    for capture in captures:
        calls = [call for call in capture.calls() if call.model == model]
        for call in sorted(calls, key=lambda call: call.start_ns):
            if model not in call.callers:
                yield CapturedRequest(call, capture)


def group_cases(requests: Iterable[CapturedRequest]) -> tuple[list[Case], int]:
    """Group requests into cases, and count those that follow a gap in their sequence."""
    groups: list[list[CapturedRequest]] = []
    by_key: dict[int, list[CapturedRequest]] = {}
    # An older capture has no place, so its sequence is followed by the client's ID and flags.
    by_id: dict[int | str, list[CapturedRequest]] = {}
    count = 0
    for request in requests:
        count += 1
        place, options = request.call.sequence, request.call.options
        if place is not None:
            if place.key not in by_key:
                groups.append(by_key.setdefault(place.key, []))
            by_key[place.key].append(request)
        elif not options.sequence_id:
            groups.append([request])
        else:
            if options.flags & SEQUENCE_START:
                groups.append([])
                by_id[options.sequence_id] = groups[-1]
            by_id.get(options.sequence_id, []).append(request)
            if options.flags & SEQUENCE_END:
                by_id.pop(options.sequence_id, None)
    cases = list(filter(None, map(_up_to_first_gap, groups)))
    return cases, count - sum(map(len, cases))


def _up_to_first_gap(group: list[CapturedRequest]) -> Case:
    by_position = {each.call.sequence.position: each for each in group if each.call.sequence}
    if not by_position:
        return tuple(group)
    case: list[CapturedRequest] = []
    while len(case) in by_position:
        case.append(by_position[len(case)])
    return tuple(case)
