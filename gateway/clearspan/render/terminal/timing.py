"""The part of `why` that says where a request's time went, why, and what to do about it."""

from collections.abc import Iterator

from ... import wording
from ...analysis.critical_path import BATCHING, REMOTE, WAITS
from ...analysis.peers import MIN_EXCESS_NS
from ...tracing.schema import Document
from ..stage_wording import RESTART_ADVICE, stage_advice, stage_phrase
from .changes import change_advice, change_notes
from .finding import add_remark
from .neighbours import size_notes, slowness_notes
from .page import TextPage
from .profile import profile_notes
from .stages import add_critical_path

_REASON_ADVICE = {
    "load": "raise `count` in the `instance_group` of `{model}`, or batch its requests",
    "own_calls": "make fewer and larger calls to `{model}`, or let it batch them",
    "shapes": "pad the inputs of `{model}` to a few shapes, or set `allow_ragged_batch` on them",
    "restart": RESTART_ADVICE,
    "first_use": "add `model_warmup` to the config of `{model}`, or do that work in `initialize`",
    "large_input": "the time grows with the input: limit its size, or split it",
}
# A request with a fault gets a table only if it took so long that time may be part of the problem.
_LONG_NS = 10**9


def time_matters(trace: Document, verdict: Document) -> bool:
    """Whether the page should say where the time went."""
    part = verdict["bottleneck"]
    if part is None or trace["kind"] in ("load", "event"):
        return False
    if trace["duration_ns"] > _LONG_NS or any(profile_notes(verdict["profile"])):
        return True
    if verdict["verdict"] == "failed":
        never_ran = verdict["step"] and not verdict["step"]["batch"]
        return bool(never_ran and part["stage"] in WAITS)
    return bool(verdict["verdict"] != "flagged" or verdict["slow"] or _needs_advice(verdict))


def add_timing(page: TextPage, verdict: Document) -> None:
    usual, part = verdict["usual"], verdict["bottleneck"]
    spent = f"{wording.duration(part['ns'])} went on {stage_phrase(part)}"
    page.blank_line()
    if usual is None:
        page.paragraph(f"There is no healthy request to compare it with. Here, {spent}.")
    else:
        typical = wording.duration(usual["median_ns"])
        sized = " for its size" if verdict["large"] and usual["like_size"] else ""
        if verdict["slow"]:
            ratio = wording.times(verdict["duration_ns"] / max(1, usual["median_ns"]))
            headline = f"{sized}: {ratio} the usual {typical}; {spent}"
            page.paragraph(("slow", "bold yellow"), (headline, "bold"), hang="  ")
        else:
            page.paragraph(f"The usual time{sized} is {typical}. Here, {spent}.")
    for note in _notes(verdict):
        add_remark(page, "note", note)
    if _needs_advice(verdict) and (advice := _advice(verdict)):
        add_remark(page, "help", advice)
    page.blank_line()
    add_critical_path(page, verdict)


def _notes(verdict: Document) -> Iterator[str]:
    change = verdict["change"]
    if change and (verdict["slow"] or verdict["reason"] == "deploy"):
        yield from change_notes(change)
        if change["slowed"] and verdict["reason"] != "deploy":
            yield "that deploy is not the main reason why this request was slow"
    yield from profile_notes(verdict["profile"])
    yield from size_notes(verdict)
    if step := verdict["bottleneck_step"]:
        yield from slowness_notes(verdict)
        if verdict["bottleneck"]["stage"] == REMOTE and (id := step["remote_span_id"]):
            yield f"that server has its own trace: clearspan why {id} --url ITS_HTTP_ADDRESS"


def _needs_advice(verdict: Document) -> bool:
    """Whether the request was slow, or mostly waited. A wait may be usual, and still be curable."""
    part = verdict["bottleneck"]
    if verdict["slow"] or verdict["reason"] == "deploy":
        return True
    # A batching delay that is usual is one that somebody chose.
    is_wait = part["stage"] in WAITS and part["stage"] != BATCHING
    return bool(is_wait and part["ns"] > max(MIN_EXCESS_NS, verdict["duration_ns"] / 2))


def _advice(verdict: Document) -> str:
    part, reason = verdict["bottleneck"], verdict["reason"]
    if reason == "deploy":
        return change_advice(verdict["change"])
    if reason in _REASON_ADVICE:
        return _REASON_ADVICE[reason].format(**part)
    return stage_advice(part)
