"""Finds inputs that have grown, and that take longer for it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from .... import wording
from .. import token_load
from ..change_points import latest_rise
from ..shifts import MIN_GROUP, find_shift, is_more_common
from ..sizes import expected_ns, of_like_size
from ..traffic import Calls, mean, pick, since
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, added_ns, is_material

_SIZE_FACTOR = 1.5
_TIME_FACTOR = 1.4
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
_MIN_CLIENT_SHARE = 0.8


def find_grown_inputs(inquiry: Inquiry) -> Iterator[Cause]:
    """Yield one cause, even if the larger input slows each step that it passes through."""
    heavy = {cause.context["client"] for cause in inquiry.causes if cause.kind == "client"}
    found = filter(None, (_cause(inquiry, model, calls) for model, calls in inquiry.unexplained()))
    causes = [cause for cause in found if cause.context.get("client") not in heavy]
    if causes:
        largest = max(causes, key=lambda cause: cause.size_ns)
        if others := [cause.model for cause in causes if cause is not largest]:
            largest.size_ns = sum(cause.size_ns for cause in causes)
            largest.evidence.append(f"it slows {', '.join(f'`{name}`' for name in others)} too")
        largest.also_explains = others
        yield largest


def _cause(inquiry: Inquiry, model: str, calls: Calls) -> Cause | None:
    if token_load.has_tokens(calls):
        return None  # `token_growth` judges a language model's prompts.
    rise = latest_rise(calls.wall_ns, calls["size"], _SIZE_FACTOR, 1)
    if rise is None:
        return None
    before, during = pick(calls, rise.baseline), pick(calls, rise.since)
    present = inquiry.traffic.in_window(pick(calls, rise.present))
    shift = find_shift(before.service_ns, present.service_ns, _TIME_FACTOR, _MIN_EXCESS_NS)
    if shift is None:
        return None
    excess_ns = mean(present, present.service_ns) - mean(before, before.service_ns)
    size_ns = added_ns(before, present, excess_ns)
    large = pick(present, present["size"] > rise.shift.line)
    if (
        not len(large)
        or not is_material(size_ns, before)
        or _small_ones_slowed_too(before, present)
    ):
        return None
    grew = _growth_in_words(before, large)
    message = f"{grew}, so `{model}` takes {evidence.took(shift, 'of before')}"
    if from_client := _growth_in_requests(inquiry, model, before, large):
        message += f"; in the requests to `{inquiry.traffic.model}`, {from_client}"
    hint = f"find out why callers send more; limit or split the input, or size `{model}` for it"
    cause = Cause("input", model, message, hint, during, large, size_ns)
    share = large.weight.sum() / present.weight.sum()
    cause.evidence += [
        f"{wording.percent(share)} of the calls have the larger input",
        *evidence.before_and_after(before, present),
        *evidence.changes_at_onset(inquiry, before, during),
    ]
    usual, larger = evidence.typical_step(before), evidence.typical_step(large)
    cause.context = {
        "input": evidence.most_grown_input(usual, larger),
        "before_bytes": usual.input_bytes,
        "after_bytes": larger.input_bytes,
    }
    if client := sender_of(large, pick(calls, calls["size"] <= rise.shift.line)):
        cause.message += f"; the large ones come from client `{client}`"
        cause.context["client"] = client
    return cause


def _small_ones_slowed_too(before: Calls, present: Calls) -> bool:
    """Say whether calls of the old sizes have slowed about as much, so that size is not why."""
    alike = of_like_size(before, present)
    if len(alike) < 2 * MIN_GROUP:
        return False
    factor = np.median(alike.service_ns / expected_ns(before, alike, "service_ns"))
    overall = present.service_ns.mean() / max(1, before.service_ns.mean())
    # They have if their slowdown is at least half of the whole, on a logarithmic scale.
    return bool(factor**2 > overall)


def _growth_in_words(before: Calls, large: Calls) -> str:
    usual, larger = evidence.typical_step(before), evidence.typical_step(large)
    name = evidence.most_grown_input(usual, larger)
    sizes = (evidence.tensor_of(step, name) for step in (usual, larger))
    return "input `{}` grew from {} to {}".format(name, *sizes)


def _growth_in_requests(inquiry: Inquiry, model: str, before: Calls, large: Calls) -> str:
    """Describe the growth in the clients' own terms, if a step's input grew because theirs did."""
    if model == inquiry.traffic.model:
        return ""
    requests = since(inquiry.traffic.requests, before.wall_ns[0])
    then, now = (pick(requests, np.isin(requests.wall_ns, c.wall_ns)) for c in (before, large))
    has_grown = np.median(now["size"]) >= _SIZE_FACTOR * max(1, np.median(then["size"]))
    words = _growth_in_words(then, now) if has_grown else ""
    return "" if words == _growth_in_words(before, large) else words


def sender_of(large: Calls, small: Calls) -> str:
    """Name the client that sends the large inputs, if one sends most of them and little else."""
    client, count = Counter(large.client).most_common(1)[0]
    stands_out = is_more_common(large.client == client, small.client == client)
    return str(client) if count >= _MIN_CLIENT_SHARE * len(large) and stands_out else ""
