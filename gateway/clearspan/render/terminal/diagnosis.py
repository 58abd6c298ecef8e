"""The page that `clearspan why --model` prints: the causes, and where the time goes."""

import shlex

from ... import wording
from ...tracing.schema import Document
from ..history_wording import JUMPS_TITLE, cause_extent, jump_sentence, period
from ..stage_wording import stage_label
from ..token_wording import token_time
from .finding import add_remark, code_label
from .headers import add_next_steps
from .history import add_changes, add_config_diff, add_gaps
from .page import ID_STYLE, TextPage, cell

_VERDICTS = {
    "healthy": ("looks healthy: no cause of slowness or failure was found", "bold green"),
    "problem": ("has a problem", "bold red"),
    "too_few": ("has had too few requests to judge", "bold yellow"),
}
# `stats` shows each kind of cause best by this field.
_FIELDS = {"deploy": "version", "batching": "batch_size", "errors": "code", "saturation": "step"}
_FIELDS |= {"prefix_cache": "client"} | {kind: kind for kind in ("client", "instance", "server")}
_MIN_SHARE = 0.02
_MODEL_COLUMNS = 30
_STAGE_COLUMNS = 16
_BAR_COLUMNS = 16


def render_diagnosis(diagnosis: Document, flags: str = "", window: str = "") -> TextPage:
    """Render a diagnosis. `flags` goes on each suggested command, and `window` on a `stats`."""
    page = TextPage()
    add_gaps(page, diagnosis)
    _add_header(page, diagnosis)
    for number, cause in enumerate(diagnosis["causes"], 1):
        _add_cause(page, cause, f"{number}. ", "bold red")
    if diagnosis["ended"]:
        page.heading("Earlier in the window, and over now")
    for cause in diagnosis["ended"]:
        _add_cause(page, cause, "", "bold yellow")
    # An older server gives neither warnings nor jumps.
    for warning in diagnosis.get("warnings", ()):
        _add_warning(page, warning)
    if jumps := diagnosis.get("value_jumps"):
        page.heading(JUMPS_TITLE)
        for jump in jumps:
            page.paragraph((jump_sentence(jump), "yellow"), lead="  ", hang="    ")
    _add_time(page, diagnosis["time"])
    add_changes(page, diagnosis["changes"])
    if diagnosis["causes"] and not diagnosis["private"]:
        page.blank_line()
        page.faint("Config diffs and lines of source need the debug token: give --token.")
    if diagnosis["requests"]["count"]:
        add_next_steps(page, _next_steps(diagnosis, window), flags)
    return page


def _add_header(page: TextPage, diagnosis: Document) -> None:
    requests, verdict = diagnosis["requests"], _VERDICTS[diagnosis["verdict"]]
    if diagnosis["verdict"] == "healthy" and diagnosis.get("warnings"):
        verdict = ("has warnings, but no cause of slowness or failure was found", "bold yellow")
    if diagnosis["verdict"] == "healthy" and requests["errors"]:
        verdict = ("has had failures, but no lasting cause was found", "bold yellow")
    page.paragraph((diagnosis["model"], "bold"), " ", verdict, ".")
    if not requests["count"]:
        last_ns = diagnosis["last_request_ns"]
        last = f" The last was at {wording.clock(last_ns)}." if last_ns else ""
        since = wording.clock(diagnosis["since_ns"])
        page.faint(f"It has had none since {since}.{last} --since looks further back.")
        return
    facts = [
        f"{wording.counted(requests['count'], 'request')} "
        + period(requests["first_ns"], requests["last_ns"]),
        f"{requests['errors']:,} failed",
        *([f"{requests['cancelled']:,} cancelled"] if requests["cancelled"] else []),
        *(f"p{share} {wording.duration(requests[f'p{share}_ns'])}" for share in (50, 99)),
    ]
    page.faint(" · ".join(facts))
    if tokens := requests.get("tokens"):
        facts = [f"{tokens['input']:,} tokens in", f"{tokens['output']:,} out"]
        for title, name in (("first token", "first_token"), ("each token", "per_token")):
            facts += [f"{title} p50 {token_time(tokens[name], 50)}"] if tokens[name] else []
        page.faint(" · ".join(facts))


def _add_cause(page: TextPage, cause: Document, number: str, style: str) -> None:
    page.blank_line()
    message = (f": {cause['message']}", "bold")
    page.paragraph((cause["kind"], style), message, lead=number, hang="   ")
    for note in (cause_extent(cause), *cause["evidence"]):
        add_remark(page, "note", note)
    if diff := cause["context"].get("config_diff"):
        add_remark(page, "note", "its config changed:")
        add_config_diff(page, diff, " " * 11)
    if "until_ns" not in cause:
        add_remark(page, "help", cause["hint"])
    if ids := " ".join(map(wording.short_id, cause["example_ids"])):
        page.paragraph((ids, ID_STYLE), lead=("   examples: ", "dim"))


def _add_warning(page: TextPage, warning: Document) -> None:
    page.blank_line()
    label = code_label("warning", warning["code"])
    page.paragraph(label, f": {warning['message']}", hang="   ")
    add_remark(page, "help", warning["hint"])


def _add_time(page: TextPage, parts: list[Document]) -> None:
    shown = [part for part in parts if part["share"] >= _MIN_SHARE]
    if not shown:
        return
    page.heading("Where the time went, for the mean request of the whole window")
    names = [part["model"] or "(request)" for part in shown]
    columns = min(_MODEL_COLUMNS, max(map(len, names)))
    for name, part in zip(names, shown, strict=True):
        page.row(
            "  ",
            cell(name, columns),
            "  ",
            cell(stage_label(part["stage"]), _STAGE_COLUMNS),
            cell(wording.duration(part["ns"]), 8, right=True),
            cell(wording.percent(part["share"]), 6, right=True),
            "  ",
            ("█" * round(_BAR_COLUMNS * part["share"]), "blue"),
        )


def _next_steps(diagnosis: Document, window: str) -> dict[str, str]:
    """Map each command that is worth running next to its purpose."""
    model, field, purposes = diagnosis["model"], "step", {}
    if diagnosis["causes"]:
        cause = diagnosis["causes"][0]
        context = cause["context"]
        if examples := context.get("waiting_ids") or cause["example_ids"]:
            purposes[f"why {wording.short_id(examples[0])}"] = "one of the requests that it affects"
        field = (
            f"input:{context['input']}" if "input" in context else _FIELDS.get(cause["kind"], field)
        )
        if field == "version" and context["version"] == context["previous_version"]:
            field = "stage"
        model = model if field in ("step", "code") else cause["model"]
    elif slowest := diagnosis["slowest"]:
        took = wording.duration(slowest["duration_ns"])
        purposes[f"why {wording.short_id(slowest['span_id'])}"] = f"a slow request, of {took}"
    if diagnosis["requests"]["errors"] and not diagnosis["causes"]:
        purposes[f"traces --model {shlex.quote(model)} --status error"] = "the failed requests"
    stats = f"stats --model {shlex.quote(model)} --by {shlex.quote(field)}{window}"
    return purposes | {stats: "the figures"}
