"""Words for a profile's summary and its lines, which `why` and `trace` share."""

from .. import wording
from ..analysis import profile
from ..tracing.schema import Document

# A detail of a line is mentioned only if it concerns this much of the line's time.
_NOTABLE_SHARE = 0.3


def percent(share: float) -> str:
    return f"{share:.0%}"


def sample_extent(summary: Document) -> str:
    samples = wording.counted(summary["samples"], "sample")
    return f"{samples} over {wording.duration(summary['sampled_ns'])}"


def is_notable(line: Document, ns: int) -> bool:
    return bool(ns >= _NOTABLE_SHARE * line["ns"])


def activity(line: Document) -> str:
    """Say whether a line computed or waited, as a phrase that follows "it"."""
    cpu, runnable = wording.duration(line["cpu_ns"]), wording.duration(line["runnable_ns"])
    match line["activity"]:
        case profile.COMPUTING:
            return "computed"
        case profile.STARVED:
            return f"computed for {cpu} and waited {runnable} for a free CPU core"
        case profile.CALLING:
            names = ", ".join(f"`{name}`" for name in line["calls"])
            return f"waited for its call to {names or 'another model'}"
        case profile.OTHER_THREADS:
            return "waited while other threads or tasks of its worker computed"
        case profile.WAITING:
            return "waited"
    return f"computed for {cpu} and waited for the rest"


def innermost_call(line: Document) -> str:
    """Name the library function below a line, as a phrase that follows its activity, or ""."""
    call = line["innermost"]
    if not call or line["activity"] == profile.CALLING or not is_notable(line, call["ns"]):
        return ""
    part = "" if call["ns"] >= 0.9 * line["ns"] else f"{wording.duration(call['ns'])} of it "
    return f", {part}in `{call['function']}` ({call['where']})"


def suspect_lines(line: Document) -> str:
    """Name the lines that an inferred time may belong to, or return "" if there is no doubt."""
    if not is_notable(line, line["inferred_ns"]) or line["first_line"] == line["last_line"]:
        return ""
    return f"lines {line['first_line']} to {line['last_line']}"


def line_behaviour(line: Document) -> str:
    """Describe what a line did, with any caveat in brackets, as a phrase that follows "it"."""
    text = activity(line) + innermost_call(line)
    if is_notable(line, line["inferred_ns"]):
        doubt = f", on one of {lines}" if (lines := suspect_lines(line)) else ""
        text += f" (GIL held{doubt})"
    if is_notable(line, line["shared_thread_ns"]):
        text += " (on a shared thread)"
    return text
