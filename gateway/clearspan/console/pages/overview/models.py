"""The overview's table, which has a row for every model."""

from collections.abc import Callable, Mapping
from xml.etree.ElementTree import Element

from .... import wording
from ....render.html.components import TableColumn, card, empty, link, table
from ....render.html.elements import Content, element
from ....tracing.schema import Document
from ...charts.trends import count_trend, latency_trend
from ...layout import hidden_fields
from ...parts import failed_share, state_badge, state_of
from ...visit import Visit

_SORT_KEYS: dict[str, Callable[[Document], float]] = {
    "rate": lambda group: group["rate"],
    "errors": lambda group: group["errors"] / group["count"],
    "p50": lambda group: group["p50_ns"],
    "p99": lambda group: group["p99_ns"],
}
_COLUMNS = (
    ("name", TableColumn("Model")),
    ("", TableColumn("State", "tight")),
    ("rate", TableColumn("Per second", "number.trended")),
    ("errors", TableColumn("Failed", "number.trended")),
    ("p50", TableColumn("p50", "number")),
    ("p99", TableColumn("p99", "number.trended")),
)


def filter_form(visit: Visit) -> Element:
    label = "Filter the models"
    box = element(
        "input", type="search", name="q", value=visit.text("q"), placeholder=label, aria_label=label
    )
    kept = hidden_fields(visit, (name for name in visit.parameters if name != "q"))
    return element(
        "form.title-tool.buttons", box, element("button", "Filter"), *kept, action="/#models"
    )


def models_card(
    visit: Visit,
    inventory: Mapping[str, Document],
    groups: Mapping[str, Document],
    diagnoses: Mapping[str, Document],
) -> Element:
    everyone, wanted, order = sorted({*inventory, *groups}), visit.text("q"), visit.text("sort")
    names = [name for name in everyone if wanted.casefold() in name.casefold()]
    states = {name: state_of(visit, inventory.get(name)) for name in names}
    troubled = {name for name in names if states[name] in ("down", "failed")}
    troubled |= {name for name, diagnosis in diagnoses.items() if diagnosis["causes"]}
    if order != "name":
        measure = _SORT_KEYS.get(order, _SORT_KEYS["rate"])
        names.sort(key=lambda name: -measure(groups[name]) if name in groups else 1)
    if order not in ("name", *_SORT_KEYS):
        names.sort(key=lambda name: name not in troubled)
    columns = [
        column._replace(
            href=visit.here(sort=None if key == order else key) + "#models", is_sorted=key == order
        )
        if key
        else column
        for key, column in _COLUMNS
    ]
    rows = (
        [
            _name_cell(visit, name, inventory.get(name), groups.get(name)),
            state_badge(states[name], has_problem=name in troubled),
            *_figure_cells(groups.get(name)),
        ]
        for name in names
    )
    if names:
        content = table(columns, rows)
    elif everyone:
        content = empty(
            "No model's name has that text. ", link(visit.here(q=None), "Show them all")
        )
    elif visit.reader.is_live:
        content = empty("There is no model. Add one to the server's `--model-repository`.")
    else:
        content = empty("No model had a request in this time range.")
    count = wording.counted(len(everyone), "model")
    note = "Each chart shows its figure over time. A step's figures are those of its calls."
    aside = element("span.faint", f"{len(names):,} of {count}" if wanted else count)
    return card("Models", content, id="models", note=note if groups else "", aside=aside)


def _name_cell(visit: Visit, name: str, model: Document | None, group: Document | None) -> Element:
    facts = (
        [model["engine"], *(f"v{each['version']}" for each in model["versions"][-1:])]
        if model
        else []
    )
    facts += ["step"] if group and not group["direct"] else []
    details = element("small", " · ".join(filter(None, facts)))
    return element("span.named", link(visit.model_url(name), name), details)


def _figure_cells(group: Document | None) -> list[Content]:
    if group is None:
        return [_with_trend(element("span.faint", "0"), None), None, None, None]
    trend = group["trend"]
    return [
        _with_trend(wording.rate(group["rate"]), count_trend(trend, "count", "plain")),
        _with_trend(failed_share(group), count_trend(trend, "errors", "error")),
        wording.duration(group["p50_ns"]),
        _with_trend(wording.duration(group["p99_ns"]), latency_trend(trend)),
    ]


def _with_trend(figure: Content, chart: Element | None) -> Element:
    return element("span.trend", figure, element("span.spark") if chart is None else chart)
