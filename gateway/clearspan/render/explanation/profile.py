"""Says which line of a model a slow step spent its time on."""

from collections.abc import Iterator

from ... import wording
from ...tracing.schema import Document
from ..profile_wording import activity, innermost_call, is_notable, percent, suspect_lines

# Lines that cover less of a step than this do not explain it, as when it mostly sat in a queue.
_MIN_STEP_SHARE = 0.3
_MIN_SAMPLES = 3
_MIN_LINE_SHARE = 0.2
_MAX_LINES = 3


def profile_notes(profile: Document | None) -> Iterator[str]:
    """Yield a note for each line that took a large share, or none if the samples say too little."""
    if profile is None or not _explains_step(profile):
        return
    lines, sampled = profile["lines"], wording.duration(profile["sampled_ns"])
    total = f"the {sampled} sampled" + (" for its batch" if profile["shared"] else "")
    hot = [line for line in lines[:_MAX_LINES] if line["share"] >= _MIN_LINE_SHARE]
    if not hot:
        yield (
            f"no one line stands out: the slowest, {lines[0]['where']}, took "
            f"{percent(lines[0]['share'])} of {total}"
        )
    for line in hot:
        source = f" (`{line['source']}`)" if line["source"] else ""
        yield (
            f"{line['where']}{source} took {wording.duration(line['ns'])}, "
            f"{percent(line['share'])} of {total}; it {activity(line)}{innermost_call(line)}"
        )
        yield from _caveats(line)
    if profile["sampled_ns"] > profile["step_ns"]:
        yield "the model ran on after the request had ended, and the samples include that time"


def _explains_step(profile: Document) -> bool:
    lines = profile["lines"]
    # While the GIL is held there are no samples, but the one that follows measures all that time.
    is_measured = profile["samples"] >= _MIN_SAMPLES or any(line["inferred_ns"] for line in lines)
    return is_measured and sum(line["ns"] for line in lines) >= _MIN_STEP_SHARE * profile["step_ns"]


def _caveats(line: Document) -> Iterator[str]:
    if is_notable(line, line["inferred_ns"]):
        doubt = f"; the cause may be any of {lines}" if (lines := suspect_lines(line)) else ""
        yield (
            f"the GIL was held for {wording.duration(line['inferred_ns'])} of that, so the line is "
            f"inferred from where it was released{doubt}"
        )
    if is_notable(line, line["shared_thread_ns"]):
        yield "that line ran on a thread that serves many requests, so it may have been for another"
