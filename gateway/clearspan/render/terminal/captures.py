"""The pages that `clearspan capture` and `clearspan make-test` print."""

import base64
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from clearspan_engines.findings.finding import name_list

from ... import wording
from ...tracing.schema import Document
from .finding import add_remark
from .page import ID_STYLE, STATUS_STYLES, Piece, TextPage, cell, styled

PREVIEW_VALUES = 12
_PREVIEW_CHARS = 200
_SHOWN_RESPONSES = 5


def render_capture_list(captures: Sequence[Document], flags: str = "") -> TextPage:
    rows: list[list[Piece]] = [[(t, "dim") for t in ("ID", "TIME", "STATUS", "SIZE", "MODEL")]]
    for each in captures:
        rows.append(
            [
                (each["span_id"], ID_STYLE),
                wording.clock(each["time_unix_ns"]) if each["time_unix_ns"] else "-",
                (each["status"], STATUS_STYLES.get(each["status"], "")),
                wording.size(each["bytes"]),
                each["model"],
            ]
        )
    widths = [max(styled(piece).cell_len for piece in column) for column in zip(*rows, strict=True)]
    page = TextPage()
    for row in rows:
        page.row(styled("  ").join(map(cell, row, widths)))
    page.blank_line()
    page.row(("For the tensors of one: ", "dim"), f"clearspan capture ID{flags}")
    return page


def render_capture(document: Document, flags: str = "") -> TextPage:
    page = TextPage()
    status = document["status"] + (f" ({document['code']})" if document["code"] else "")
    page.paragraph(
        (document["span_id"], ID_STYLE),
        (f" `{document['model']}` version {document['version']}: ", "bold"),
        (status, STATUS_STYLES.get(document["status"], "")),
    )
    for fact in _facts(document):
        page.faint(fact)
    _add_tensors(page, "Inputs", document["inputs"])
    responses = document["responses"] or []
    for number, outputs in enumerate(responses[:_SHOWN_RESPONSES], 1):
        title = f"Response {number} of {len(responses):,}" if len(responses) > 1 else "Outputs"
        _add_tensors(page, title, outputs)
    page.blank_line()
    for label, remark in _remarks(document, flags):
        add_remark(page, label, remark)
    return page


def _facts(document: Document) -> Iterator[str]:
    if document["model"] != document["models"][0]:
        yield f"a step of a request to `{document['models'][0]}`: {document['request_status']}"
    if document["request_id"]:
        yield f"request ID: {document['request_id']}"
    if document["parameters"]:
        yield f"parameters: {json.dumps(document['parameters'], ensure_ascii=False)}"
    if sequence := document["sequence"]:
        ends = "".join(f", {flag}" for flag in ("start", "end") if sequence[flag])
        yield f"sequence: {sequence['id']}{ends}"
    if document["batch_mates"]:
        yield f"batched with {wording.counted(len(document['batch_mates']), 'other request')}"


def _add_tensors(page: TextPage, title: str, tensors: Sequence[Document]) -> None:
    page.heading(title if tensors else f"{title}: none")
    for tensor in tensors:
        pieces: list[Piece] = [wording.tensor(tensor)]
        if tensor.get("min") is not None and math.prod(tensor["shape"]) > PREVIEW_VALUES:
            low, high = (_value(tensor[key], tensor["datatype"]) for key in ("min", "max"))
            pieces.append((f", from {low} to {high}", "dim"))
        for key, word in (("nan", "NaN"), ("infinite", "infinite")):
            if tensor.get(key):
                pieces += [", ", (f"{tensor[key]:,} {word}", "yellow")]
        page.paragraph(*pieces, lead="  ")
        page.paragraph(_preview(tensor), lead="    ")


def _preview(tensor: Document) -> str:
    if tensor["data"] is None:
        start = base64.b64decode(tensor["raw"]["base64"]).hex(" ")
        return "its data does not fit that layout" + (f", and begins {start}" if start else "")
    values = [_value(value, tensor["datatype"]) for value in tensor["data"]]
    more = math.prod(tensor["shape"]) - len(values)
    return "[" + ", ".join([*values, *([f"... {more:,} more"] if more else [])]) + "]"


def _value(value: Any, datatype: str) -> str:
    if datatype != "BYTES":
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    if isinstance(value, str):
        size, limit = len(value.encode()), _PREVIEW_CHARS
    else:
        value = base64.b64decode(value["base64"])
        size, limit = len(value), _PREVIEW_CHARS // 4  # An escaped byte takes four characters.
    shown = repr(value[:limit])
    return f"{shown}... ({wording.size(size)})" if len(value) > limit else shown


def _remarks(document: Document, flags: str) -> Iterator[tuple[str, str]]:
    id = wording.short_id(document["span_id"])
    if not document["response_count"]:
        yield "note", "it sent no outputs"
    elif document["why_no_outputs"]:
        yield "note", f"its outputs were not kept: {document['why_no_outputs']}"
    elif len(document["responses"]) > _SHOWN_RESPONSES:
        yield "note", "--json and --npz have every response"
    if others := [model for model in document["models"] if model != document["model"]]:
        yield "help", f"--step NAME shows another of its models: {name_list(others)}"
    is_step = document["model"] != document["models"][0]
    step = f" --step {shlex.quote(document['model'])}" if is_step else ""
    yield "help", f"clearspan make-test {id}{step}{flags}"


def render_written_test(document: Document) -> TextPage:
    page = TextPage()
    files = " and ".join(filter(None, (document["test"], document["data"])))
    purpose = "reproduces the fault in" if document["fault"] else "is a regression test of"
    page.heading(f"Wrote {files}. It {purpose} `{document['model']}`.")
    private = "it holds the request's real values, so look at them before you commit it"
    for note in filter(None, (document["fault"], *document["notes"], private)):
        add_remark(page, "note", note)
    add_remark(page, "help", document["command"])
    return page
