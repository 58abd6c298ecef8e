"""The report of `clearspan doctor`, as plain text that survives being pasted into a bug."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from ...text import printable
from ...tracing.schema import Document
from ...wording import counted

_STATUS_CHARS = len("warning")


def doctor_report(document: Document) -> str:
    return "\n".join(map(printable, _lines(document)))


def _lines(document: Document) -> Iterator[str]:
    yield f"clearspan {document['version']} doctor"
    for section, grouped in groupby(document["checks"], itemgetter("section")):
        checks = list(grouped)
        width = max(len(check["name"]) for check in checks)
        yield from ("", section.capitalize())
        for check in checks:
            status = "FAILED" if check["status"] == "failed" else check["status"]
            lead = f"  {status:<{_STATUS_CHARS}}  {check['name']:<{width}}  "
            first, *more = check["message"].splitlines() or [""]
            more += [f"| {line}" for line in check["log"]]
            more += [f"hint: {check['hint']}"] if check["hint"] else []
            yield lead + first
            yield from (" " * len(lead) + line for line in more)
    counts = Counter(check["status"] for check in document["checks"])
    yield ""
    yield (
        f"{counts['failed']} failed, {counted(counts['warning'], 'warning')}, "
        f"{counts['ok']} passed, {counts['skipped']} skipped."
    )
