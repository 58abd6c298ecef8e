"""Says how other requests, or an unusual input, bear on a step that was slow or that failed."""

from collections.abc import Iterator

from ... import wording
from ...analysis import critical_path as stages
from ...analysis.reasons import is_judged_by_tokens
from ...analysis.tree import ODD_SIZE_FACTOR, input_bytes
from ...tracing.schema import Document
from .tokens import caller_name

_MATES_NAMED = 4
_BUSY_NOTES = {
    "restart": "an instance of `{model}` had restarted, and the backlog was not yet clear",
    "first_use": "the instance was busy with its first use since it loaded, which took far longer",
    "shapes": "the batches ahead had room, but requests of different shapes cannot share a batch",
    "own_calls": "it made several calls to `{model}`, which took turns on the instance",
}


def slowness_notes(verdict: Document) -> Iterator[str]:
    """Yield what explains the bottleneck: who held the instance, the batch, or a large input."""
    step, stage = verdict["bottleneck_step"], verdict["bottleneck"]["stage"]
    if stage == stages.BUSY:
        if note := _BUSY_NOTES.get(verdict["reason"]):
            yield note.format(model=step["model"])
        yield from _queue_notes(step)
    elif stage == stages.MODEL_QUEUE:
        # A cause in a language model's engine names the requests itself.
        if verdict["reason"] in ("model_queue", "deploy") and step["ahead"]:
            first, count = step["ahead"][0], wording.counted(step["ahead_count"], "other request")
            longest = f"{caller_name(first)} for {wording.duration(first['held_ns'])}"
            yield f"the model worked on {count} while it waited, longest on {longest}"
    elif stage == stages.BATCHING:
        if batch := step["batch"]:
            reason = batch["reason"].replace("_", " ")
            yield f"the batch left with {wording.counted(batch['size'], 'request')}: {reason}"
    elif stage not in stages.WAITS:
        if verdict["reason"] == "first_use":
            yield f"this was the first use of instance {step['instance']} since it loaded"
        yield from _batch_notes(verdict)
        if verdict["slow"] and step["usual"]:
            yield from _unusual_notes(verdict)


def padding_notes(step: Document) -> Iterator[str]:
    """Say how much of a step's batch was padding, and how far this request was padded."""
    batch = step["batch"]
    if not (batch and batch.get("padding_share")):
        return
    note = f"its batch in `{step['model']}` was {wording.percent(batch['padding_share'])} padding"
    if batch["padded_inputs"]:
        first = batch["padded_inputs"][0]
        shapes = f"{wording.shape(first['shape'])} to {wording.shape(first['padded_shape'])}"
        yield f"{note}; its own `{first['name']}` was padded from {shapes}"
    else:
        yield f"{note}, which brought the others up to its size"


def size_notes(verdict: Document) -> Iterator[str]:
    """If a request is large, and is compared with others that are, say how it differs from most."""
    if not (verdict["large"] and verdict["usual"]["like_size"]) or is_judged_by_tokens(verdict):
        return
    most = verdict["usual"]["any_size"]
    typical = f"most requests take {wording.duration(most['median_ns'])}"
    if input_bytes(verdict["inputs"]) > ODD_SIZE_FACTOR * input_bytes(most["inputs"]):
        contrast = _contrast(verdict["inputs"], most["inputs"], "usually")
        yield f"{typical}, but its input is large: {contrast}"
    else:
        yield f"{typical}, but they send far fewer responses, usually {most['responses']:,}"


def batch_failure_notes(verdict: Document) -> Iterator[str]:
    """If the step's whole batch failed, say so, and name the member that is the likely cause."""
    step = verdict["step"]
    batch = step["batch"]
    if not (batch and batch["mates"] and step["code"]):
        return
    if any(mate["code"] != step["code"] for mate in batch["mates"]):
        return
    yield f"all {batch['size']} requests of its batch failed together"
    suspect = batch["suspect"]
    if suspect is None:
        names = ", ".join(
            wording.short_id(mate["span_id"]) for mate in batch["mates"][:_MATES_NAMED]
        )
        more = ", ..." if len(batch["mates"]) > _MATES_NAMED else ""
        yield f"none stands out by its shapes; the others are {names}{more}"
    elif suspect["span_id"] == verdict["span_id"]:
        contrast = _contrast(step["inputs"], batch["mates"][0]["inputs"], "another's")
        yield f"this request is the odd one out: {contrast}"
    else:
        contrast = _contrast(step["inputs"], suspect["inputs"], "theirs")
        yield f"the odd one out, and so the likely cause, is {_name(suspect)}: {contrast}"


def _queue_notes(step: Document) -> Iterator[str]:
    if not step["ahead"]:
        return
    first = step["ahead"][0]
    given = f", given {wording.tensors(first['inputs'])}" if first["inputs"] else ""
    held = f"{_name(first)} held the instance for {wording.duration(first['held_ns'])}{given}"
    if step["ahead_count"] > 1:
        yield f"{step['ahead_count']:,} requests ran while it waited; the longest, {held}"
    else:
        yield f"request {held}"


def _batch_notes(verdict: Document) -> Iterator[str]:
    step = verdict["bottleneck_step"]
    batch = step["batch"]
    others = batch["size"] - 1 - batch["own_mates"] if batch else 0
    if not others:
        return
    shared = f"it shared a batch with {wording.counted(others, 'other request')}"
    suspect = batch["suspect"]
    if suspect is None:
        yield shared
    elif suspect["span_id"] == verdict["span_id"]:
        runner_up = max(batch["mates"], key=lambda mate: input_bytes(mate["inputs"]))
        contrast = _contrast(step["inputs"], runner_up["inputs"], "next")
        yield f"{shared}, and was the largest: {contrast}"
    else:
        yield f"{shared}, and {_name(suspect)} was far larger"
        yield _contrast(step["inputs"], suspect["inputs"], "largest")


def _unusual_notes(verdict: Document) -> Iterator[str]:
    step = verdict["bottleneck_step"]
    usual = step["usual"]
    by_size = not is_judged_by_tokens(verdict)
    if by_size and input_bytes(step["inputs"]) > ODD_SIZE_FACTOR * input_bytes(usual["inputs"]):
        yield f"its input is large: {_contrast(step['inputs'], usual['inputs'], 'usually')}"
    if by_size and 0 < ODD_SIZE_FACTOR * usual["responses"] < step["responses"]:
        yield f"it sent {step['responses']:,} responses, and usually sends {usual['responses']:,}"
    if step["hash"] not in usual["hashes"] and not verdict["change"]:
        yield f"the model's config or code differs: hash {step['hash']}, not {usual['hashes'][0]}"


def _contrast(yours: list[Document], theirs: list[Document], label: str) -> str:
    """Describe the tensor that differs most, by shape if that shows it and otherwise by size."""
    own, other = ({tensor["name"]: tensor for tensor in side} for side in (yours, theirs))

    def difference(name: str) -> tuple[int, bool]:
        one, another = own.get(name, {}), other.get(name, {})
        sizes = abs(one.get("bytes", 0) - another.get("bytes", 0))
        return sizes, one.get("shape") != another.get("shape")

    name = max(own | other, key=difference)

    def shown(tensor: Document | None) -> str:
        if tensor is None:
            return "absent"
        by_shape = difference(name)[1]
        return wording.shape(tensor["shape"]) if by_shape else wording.size(tensor["bytes"])

    return f"`{name}`: yours {shown(own.get(name))}, {label} {shown(other.get(name))}"


def _name(member: Document) -> str:
    id = wording.short_id(member["span_id"])
    return f"{id} ({member['request_id']})" if member["request_id"] else id
