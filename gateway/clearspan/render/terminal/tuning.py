"""The page that `clearspan tune` prints: the figures before and after, and the diff."""

import re
import shlex

from ... import wording
from ...text import printable
from ...tracing.schema import Document
from .finding import add_remark
from .page import Piece, TextPage, cell

_FIGURES = (
    ("requests/s", "rate", wording.rate),
    ("p50", "p50_ns", wording.duration),
    ("p99", "p99_ns", wording.duration),
    ("memory", "memory_bytes", wording.size),
)
_LABEL_COLUMNS, _FIGURE_COLUMNS = 12, 10
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def render_tuning(document: Document) -> TextPage:
    page = TextPage()
    page.heading(_headline(document))
    for change in document["changes"]:
        page.paragraph(f"{change['model']}: {change['message']}", lead="  ")
    sides = [side for side in ("before", "after") if document[side]]
    if sides:
        page.blank_line()
        if document["after"]:
            page.row(*_cells("", sides))
        for label, key, word in _FIGURES:
            page.row(*_cells(label, [word(document[side][key]) for side in sides]))
        page.blank_line()
        add_remark(page, "load", _load(document))
        add_remark(page, "bottleneck", _bottleneck(document["bottleneck"]))
    if document["after"]:
        turns, compared = document["confirmations"], document["verify"]["compared"]
        answers = wording.counted(compared, "answer")
        # The captures are sent more than once if they are too few to fill the clients' batches.
        if compared > document["requests"]:
            answers += f" to the {wording.counted(document['requests'], 'request')}"
        add_remark(
            page,
            "confirmed",
            f"measured again {wording.how_often(turns)}, in turns with the present configs; "
            f"verify found no difference in {answers}",
        )
    for note in document["notes"]:
        add_remark(page, "note", note)
    if not document["complete"]:
        add_remark(page, "help", "the budget ended with more to try; raise --budget")
    if document["applied"]:
        add_remark(page, "applied", "the configs are changed; reload the models to use them")
    elif document["diff"]:
        root = shlex.quote(document["diff_root"])
        remedy = f"give --apply, or feed the diff below to `patch -p1` in {root}"
        add_remark(page, "help", f"no file was changed; {remedy}")
    return page


def render_config_diff(diff: str) -> TextPage:
    """Colour a diff, for a terminal."""
    page = TextPage()
    for line in diff.replace("\ufeff", "").split("\n")[:-1]:
        page.row((line.rstrip("\r").expandtabs(4), _DIFF_STYLES.get(line[0], "")))
    return page


def patchable(diff: str) -> str:
    """Escape what could act on a terminal, but keep the tabs, line ends and BOM for patch."""
    return re.sub(r"\r(?!\n)|[^\t\r\n\ufeff]+", lambda match: printable(match[0]), diff)


def _headline(document: Document) -> str:
    model, trials = f"`{document['model']}`", wording.counted(len(document["trials"]), "trial")
    if document["outcome"] == "faster":
        speedup = wording.times(document["speedup"])
        return f"Faster: with this change, {model} serves {speedup} as many requests."
    if document["outcome"] == "out_of_time":
        return f"Out of time: the budget ended before a change to {model} could be confirmed."
    return f"Nothing better: found no faster settings for {model}, in {trials}."


def _cells(label: str, values: list[str]) -> list[Piece]:
    figures = (cell(value, _FIGURE_COLUMNS, right=True) for value in values)
    return [cell((f"  {label}", "dim"), _LABEL_COLUMNS), *figures]


def _load(document: Document) -> str:
    clients = wording.counted(document["concurrency"], "client")
    requests = wording.counted(document["requests"], "captured request")
    return f"{clients}, sending {requests} over and over with no pause"


def _bottleneck(model: Document | None) -> str:
    if model is None:
        return "no model is busy, so the gateway or the load generator sets the rate"
    return (
        f"`{model['model']}` was busy {wording.percent(model['busy_share'])} of the time, with a "
        f"mean queue of {wording.duration(model['queue_ns'])} and a mean batch size of "
        f"{model['batch_rows']:.3g}"
    )
