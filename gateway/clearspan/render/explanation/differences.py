"""Says how two requests differ."""

from ... import wording
from ...tracing.schema import Document
from ..stage_wording import stage_label

NO_DIFFERENCE = "No step differs in shapes, version, code hash, batch, outcome or time."
VALUES_NOT_COMPARED = "A trace holds no tensor values, so those were not compared."
ONLY_MINOR = "Only sizes differ, and by little. Versions, code and config are the same."


def first_difference(diff: Document, a: str = "A", b: str = "B") -> str:
    """Say where two requests first differ. `a` and `b` are what to call them."""
    label, one, other = describe_difference(diff["first"])
    place = f"`{path[-1]}`" if (path := diff["first"]["call_path"]) else "the request"
    return f"at {place}, {label}: {one} in {a}, {other} in {b}"


def describe_difference(difference: Document) -> tuple[str, str, str]:
    """Put a difference into words: what differs, its value in A, and its value in B."""
    aspect, subject = difference["aspect"], difference["subject"]

    def side(value: object) -> str:
        if isinstance(value, dict):
            return wording.tensor(value).removeprefix(f"{subject} ")
        if isinstance(value, int) and aspect == "time":
            return wording.duration(value)
        if aspect == "calls" and not value:
            return "never called"
        return "absent" if value is None else str(value)

    label = f"{aspect} {subject}".strip()
    if aspect in ("version", "hash"):
        label = "config or code hash" if aspect == "hash" else aspect
        label += f" of remote `{subject}`" if subject else ""
    elif aspect == "time":
        label = f"time: {stage_label(subject)}"
    return label, side(difference["a"]), side(difference["b"])
