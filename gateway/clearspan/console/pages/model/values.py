"""The ranges of a model's tensors, and those that jumped at a deploy."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from clearspan_engines.protocol.values import format_value

from .... import wording
from ....render.history_wording import JUMPS_TITLE, jump_sentence
from ....render.html.components import TableColumn, notice, sentence, table
from ....render.html.elements import Content, element
from ....tracing.schema import Document


def jumps_notice(jumps: Sequence[Document]) -> Element | None:
    items = (element("li", *sentence(jump_sentence(jump))) for jump in jumps)
    return notice("warning", JUMPS_TITLE, element("ul", *items)) if jumps else None


def ranges_table(ranges: Sequence[Document]) -> Element | None:
    columns = [
        *map(TableColumn, ("Model", "Tensor")),
        *(TableColumn(name, "number") for name in ("Low", "High", "Mean", "NaN or infinite")),
    ]
    rows: list[list[Content]] = [
        [
            each["model"],
            f"{each['side']} {each['tensor']}",
            *(format_value(each[name]) for name in ("low", "high", "mean")),
            wording.percent(each["non_finite_share"]),
        ]
        for each in ranges
    ]
    summary = element("summary", "Typical values of its tensors, from a sample of calls")
    return element("details", summary, table(columns, rows)) if rows else None
