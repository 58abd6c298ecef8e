"""The sentences in the timing section of `why`: where the time went, why, and what to do."""

from collections.abc import Callable, Iterator

from ... import wording
from ...analysis.critical_path import BATCHING, DECODE, MODEL_QUEUE, PREFILL, REMOTE, WAITS
from ...analysis.peers import MIN_EXCESS_NS
from ...analysis.reasons import is_judged_by_tokens
from ...tracing.schema import Document
from ..outline import NON_REQUEST_KINDS
from ..stage_wording import stage_advice, stage_phrase
from .changes import change_advice, change_notes
from .cold_starts import cold_start_advice, cold_start_notes
from .evidence import remote_why_command
from .neighbours import padding_notes, size_notes, slowness_notes
from .profile import profile_notes
from .tokens import token_hints, token_notes

_REASON_ADVICE = {
    "load": "raise `count` in the `instance_group` of `{model}`, or batch its requests",
    "own_calls": "make fewer and larger calls to `{model}`, or let it batch them",
    "shapes": "pad the inputs of `{model}` with its parameter `CLEARSPAN_PAD` or, if it is a "
    "Python model, set `allow_ragged_batch` on them",
    "restart": "`clearspan findings` says why its worker was lost; a quick load shortens a restart",
    "first_use": "add `model_warmup` to the config of `{model}`, or do that work in `initialize`",
    "large_input": "the time grows with the input: limit its size, or split it",
}
# This is for a language model's stages, when no cause in its engine was found.
_ENGINE_ADVICE = {
    MODEL_QUEUE: "the engine was short of slots or of KV cache: look at `max_num_seqs` and "
    "`gpu_memory_utilization` in the model.json of `{model}`, or add a replica",
    PREFILL: "look at what else used the engine or the device of `{model}` at that time",
    DECODE: "each token takes longer when more sequences run at once: lower `max_num_seqs` in the "
    "model.json of `{model}` or add a replica, and look at what else used its device",
}
# A request with a fault gets a table only if it took so long that time may be part of the problem.
_LONG_NS = 10**9
_MIN_STAGE_SHARE = 0.02


def time_matters(trace: Document, verdict: Document) -> bool:
    """Whether the page should say where the time went."""
    part = verdict["bottleneck"]
    if part is None or trace["kind"] in NON_REQUEST_KINDS:
        return False
    if trace["duration_ns"] > _LONG_NS or any(profile_notes(verdict["profile"])):
        return True
    if verdict["verdict"] == "failed":
        never_ran = verdict["step"] and not verdict["step"]["batch"]
        return bool(never_ran and part["stage"] in WAITS)
    return bool(verdict["verdict"] != "flagged" or verdict["slow"] or _needs_advice(verdict))


def time_spent(verdict: Document) -> str:
    part = verdict["bottleneck"]
    return f"{wording.duration(part['ns'])} went on {stage_phrase(part)}"


def timing_headline(verdict: Document) -> str:
    """Compare a request's time with the usual. If it was slow, this starts with "slow"."""
    usual, spent = verdict["usual"], time_spent(verdict)
    if usual is None:
        return f"There is no healthy request to compare it with. Here, {spent}."
    typical = wording.duration(verdict["expected_ns"])
    sized = " for its size" if verdict["large"] and usual["like_size"] else ""
    if is_judged_by_tokens(verdict):
        sized = " for its tokens"
    if not verdict["slow"]:
        return f"The usual time{sized} is {typical}. Here, {spent}."
    ratio = wording.times(verdict["duration_ns"] / max(1, verdict["expected_ns"]))
    return f"slow{sized}: {ratio} the usual {typical}; {spent}"


def timing_remarks(
    verdict: Document, clock: Callable[[int], str] = wording.clock
) -> Iterator[tuple[str, str]]:
    """Yield each "note" and any "help", with its label. `clock` formats an instant."""
    yield from (("note", note) for note in _notes(verdict, clock))
    yield from (("help", hint) for hint in token_hints(verdict))
    if _needs_advice(verdict) and (advice := _advice(verdict)):
        yield "help", advice


def main_stages(verdict: Document) -> tuple[list[Document], int]:
    """Return the stages of the critical path that are worth a row, and the time of the rest."""
    path = verdict["critical_path"]
    total_ns = sum(part["ns"] for part in path)
    shown = [part for part in path if part["ns"] >= _MIN_STAGE_SHARE * total_ns]
    return shown, total_ns - sum(part["ns"] for part in shown)


def baseline_note(verdict: Document) -> str:
    """Say which requests the usual times come from."""
    usual, change = verdict["usual"], verdict["change"]
    text = f"{wording.counted(usual['requests'], 'request')} to {verdict['model']}"
    if usual["like_size"]:
        text += " of like size"
    if change:
        text += f", from before the {'deploy' if change['kind'] == 'deploy' else 'slowdown'}"
    if usual["source"] == "history":
        text += ", as sampled in the history"
    scaled = " Prefill and decode are scaled to this one's tokens." * is_judged_by_tokens(verdict)
    return f"Usual is the median of {text}.{scaled}"


def _notes(verdict: Document, clock: Callable[[int], str]) -> Iterator[str]:
    change = verdict["change"]
    if change and (verdict["slow"] or verdict["reason"] == "deploy"):
        yield from change_notes(change, clock)
        if change["slowed"] and verdict["reason"] != "deploy":
            yield "that deploy is not the main reason why this request was slow"
    yield from cold_start_notes(verdict)
    yield from profile_notes(verdict["profile"])
    yield from size_notes(verdict)
    yield from token_notes(verdict)
    if step := verdict["bottleneck_step"]:
        yield from slowness_notes(verdict)
        yield from padding_notes(step)
        if verdict["bottleneck"]["stage"] == REMOTE and (id := step["remote_span_id"]):
            yield f"that server has its own trace: {remote_why_command(id)}"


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
    if reason == "cold_start":
        return cold_start_advice(verdict)
    if reason in _REASON_ADVICE:
        return _REASON_ADVICE[reason].format(**part)
    tokens = verdict["tokens"]
    if tokens and tokens["span_id"] == part["span_id"] and part["stage"] in _ENGINE_ADVICE:
        # Without a first token, what looks like a wait may have been the call's own prefill.
        may_be_prefill = tokens["prefill_ns"] is None and not verdict["slow"]
        return (
            ""
            if tokens["causes"] or may_be_prefill
            else _ENGINE_ADVICE[part["stage"]].format(**part)
        )
    return stage_advice(part)
