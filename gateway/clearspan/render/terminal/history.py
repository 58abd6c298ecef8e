"""The parts that `stats` and `why --model` share: changes, config diffs, and gaps in the answer."""

from collections.abc import Sequence
from itertools import groupby

from ... import wording
from ...tracing.schema import Document
from .page import TextPage

_MAX_LISTED = 8
_MODELS_NAMED = 4
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def add_changes(page: TextPage, changes: Sequence[Document]) -> None:
    """List the latest changes. Loads that changed nothing share a line, as do repeats."""
    several_servers = len({change["server"] for change in changes}) > 1
    lines = []
    for (server, what), run in groupby(changes, lambda c: (c["server"], _what_happened(c))):
        members, where = list(run), f" (on {server})" if several_servers else ""
        if what and members[0]["kind"] == "load":  # The time of each deploy matters.
            lines += [(wording.clock(load["time_ns"]), what + where) for load in members]
            continue
        text = what or _plain_loads(members)
        text += f", {len(members):,} times" if what and len(members) > 1 else ""
        lines.append((wording.clock(members[-1]["time_ns"]), text + where))
    if lines:
        cut = f" (the last {_MAX_LISTED} of {len(lines)})" if len(lines) > _MAX_LISTED else ""
        page.heading(f"Changes{cut}")
    for when, text in lines[-_MAX_LISTED:]:
        page.paragraph(text, lead=(f"  {when}  ", "dim"))


def add_config_diff(page: TextPage, diff: str, lead: str) -> None:
    for line in diff.split("\n"):
        page.paragraph((line.expandtabs(4), _DIFF_STYLES.get(line[:1], "")), lead=lead)


def add_gaps(page: TextPage, document: Document) -> None:
    for gap in document["incomplete"]:
        page.paragraph((f"This may be incomplete, because {gap}.", "yellow"))
        page.blank_line()


def period(first_ns: int, last_ns: int) -> str:
    first, last = wording.clock(first_ns), wording.clock(last_ns)
    return f"at {first}" if first == last else f"from {first} to {last}"


def _what_happened(change: Document) -> str:
    """Describe a change, or return "" for a load that changed nothing."""
    model = f"`{change['model']}`"
    match change["kind"]:
        case "server_start":
            return "the server started"
        case "restart":
            return f"instance {change['detail']} of {model} restarted"
        case "load_failed":
            return f"{model} failed to load"
    if "version" in change["changed"]:
        also = ", with a new config" if "config" in change["changed"] else ""
        return f"{model} version {change['version']} was deployed{also}"
    if change["changed"]:
        new = {"config": "a new config", "code": "new code"}[change["changed"][0]]
        return f"{model} version {change['version']} got {new}"
    return ""


def _plain_loads(loads: Sequence[Document]) -> str:
    names = list(dict.fromkeys(f"`{load['model']}`" for load in loads))
    more = f" and {len(names) - _MODELS_NAMED:,} more" if len(names) > _MODELS_NAMED else ""
    return f"{', '.join(names[:_MODELS_NAMED])}{more} loaded"
