"""The other requests that shared a step's batch, or that held its instance while it waited."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode, input_bytes
from ....tracing.schema import Document
from ...explanation.tokens import token_counts
from ..components import TableColumn, badge, card, table
from ..elements import Content, element
from .facts import RequestReport
from .parts import folded_table, request_link, step_figure

_MAX_STEPS = 4
_SHOWN_ROWS = 8
_MATES = (TableColumn("Batch mate"), TableColumn("Given"), TableColumn("Outcome", "number"))
_AHEAD = (TableColumn("Waited behind"), TableColumn("Given"), TableColumn("Held it for", "number"))


def neighbours_section(report: RequestReport) -> Element | None:
    entries = {entry["span_id"]: entry for entry in (report.baseline or {}).get("steps", ())}
    # The baseline has examined the steps that matter most, so those come first.
    steps = sorted(report.root.steps(), key=lambda step: step.span["span_id"] not in entries)
    drawn = [f for step in steps for f in _figures(report, step, entries.get(step.span["span_id"]))]
    return card("Other requests", *drawn[:_MAX_STEPS], id="neighbours") if drawn else None


def _figures(report: RequestReport, step: SpanNode, entry: Document | None) -> Iterator[Element]:
    execute = step.stage("execute")
    said, tables = [], []
    if entry and entry["ahead"]:
        said.append(f"{wording.counted(entry['ahead_count'], 'request')} ran while it waited")
        rows = [[*_cells(report, r), wording.duration(r["held_ns"])] for r in entry["ahead"]]
        tables.append(table(_AHEAD, rows))
    # A trace names its batch mates even if nothing more is known of them.
    mates = (entry and entry["mates"]) or (execute.span["links"] if execute else [])
    if execute and mates:
        said.append(f"it ran in a batch of {execute.get('batch.size'):,}")
        if share := execute.get("batch.padding_share"):
            said[-1] += f" that was {wording.percent(share)} padding"
        tables += _mate_tables(report, step, mates)
    if tables:
        yield step_figure(step, ", and ".join(said), *tables)


def _mate_tables(report: RequestReport, step: SpanNode, mates: Sequence[Document]) -> list[Element]:
    examined = filter(None, (report.verdict["step"], report.verdict["bottleneck_step"]))
    batches = (each["batch"] for each in examined if each["span_id"] == step.span["span_id"])
    suspects = {batch["suspect"]["span_id"] for batch in batches if batch and batch["suspect"]}

    def row(mate: Document) -> list[Content]:
        code = mate.get("code")
        outcome = badge("error", code) if code else badge("ok") if "code" in mate else None
        return [*_cells(report, mate, is_odd=mate["span_id"] in suspects), outcome]

    def rank(mate: Document) -> tuple[bool, int]:
        return mate["span_id"] not in suspects, -input_bytes(mate.get("inputs", ()))

    rows = [row(mate) for mate in sorted(mates, key=rank)]
    return list(folded_table(_MATES, rows, _SHOWN_ROWS))


def _cells(report: RequestReport, other: Document, *, is_odd: bool = False) -> list[Content]:
    name = element(
        "span.inline",
        request_link(report, other["span_id"]),
        element("small", other["request_id"]) if other.get("request_id") else None,
        element("small", f"from {other['client']}") if other.get("client") else None,
        badge("warning", "the odd one out") if is_odd else None,
    )
    return [name, token_counts(other) or wording.tensors(other.get("inputs", ()))]
