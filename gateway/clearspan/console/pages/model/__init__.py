"""The page of one model. Its heat map comes at once, and the other sections may follow."""

from collections.abc import Callable
from functools import cached_property
from xml.etree.ElementTree import Element

from .... import wording
from ....render.html.components import card, figures, notice, sentence
from ....render.html.elements import Content, element, preformatted
from ....tracing.schema import Document
from ...layout import refreshing
from ...parts import failed_share, gap_notices, no_traffic, page_title, state_badge
from ...recent_answers import RecentAnswers
from ...visit import View, Visit
from .config import changes_card, config_card
from .diagnosis import diagnosis_card
from .latency import latency_card, region_of
from .selection import selection_card
from .steps import steps_card
from .usage import batches_card, clients_card, workers_card

# A section that has not been begun by this time is left for the browser to fetch.
_BUDGET_SECS = 0.5


def model_page(visit: Visit, model: str, answers: RecentAnswers) -> View:
    sections = _Sections(visit, model, answers)
    if visit.part in sections.deferrable:
        return View(model, [sections.build(visit.part)])
    entry, heat_map = sections.entry, visit.reader.get("heatmap", model=model, **visit.range_query)
    content: list[Content] = [_title(visit, model, entry), *gap_notices(heat_map)]
    if entry and entry["failure"]:
        content.append(_failure(entry))
    if heat_map["requests"]["count"]:
        content.append(latency_card(visit, heat_map, _figures(heat_map["requests"])))
        if region := region_of(visit):
            content.append(selection_card(visit, model, region))
        content += [sections.soon("diagnosis"), sections.soon("steps")]
        content.append(element("div.columns", sections.soon("clients"), sections.soon("batches")))
    else:
        content += [no_traffic(visit, model), sections.soon("diagnosis"), sections.soon("steps")]
    content.append(sections.soon("workers"))
    content.append(
        element("div.columns", config_card(entry), changes_card(visit, heat_map["changes"]))
    )
    return View(model, content)


class _Sections:
    """The sections that each need an answer of their own, and the documents that they share."""

    def __init__(self, visit: Visit, model: str, answers: RecentAnswers) -> None:
        self._visit, self._model = visit, model
        self.deferrable: dict[str, Callable[[], Element | None]] = {
            "diagnosis": lambda: diagnosis_card(visit, answers.get(visit, "diagnosis", model)),
            "steps": lambda: steps_card(visit, model, self.entry, self._stats("step")),
            "clients": lambda: clients_card(visit, model, self._stats("client")),
            "batches": lambda: batches_card(self._stats("batch_size")),
            "workers": lambda: workers_card(self.entry, self._stats("instance")),
        }

    @cached_property
    def entry(self) -> Document | None:
        """The model's entry in /debug/models. Only another server of the fleet may have one."""
        return next(iter(self._visit.reader.get("models", model=self._model)["models"]), None)

    def build(self, id: str) -> Element:
        section = self.deferrable[id]()
        return element("div", id=id, hidden=True) if section is None else section

    def soon(self, id: str) -> Element:
        """Build a section now if there is time, or else leave a place for it."""
        if self._visit.elapsed_secs < _BUDGET_SECS:
            return self.build(id)
        waiting = card(id.capitalize(), element("p.busy", "Loading…"), id=id)
        return refreshing(waiting, self._visit.here(part=id), 0)

    def _stats(self, field: str) -> Document:
        return self._visit.reader.get(
            "stats", model=self._model, by=field, **self._visit.range_query
        )


def _title(visit: Visit, model: str, entry: Document | None) -> Element:
    facts = []
    if entry:
        facts = [
            entry["engine"],
            *(f"version {v['version']} (hash {v['hash']})" for v in entry["versions"]),
        ]
    links = (
        element("a.button", name, href=visit.url(path, model=model))
        for name, path in (("Its requests", "/traces"), ("Its findings", "/findings"))
    )
    state = state_badge(entry["state"] if entry else "not here")
    below = " · ".join(filter(None, facts))
    return page_title(model, state, element("span.buttons.switch", *links), below=below)


def _failure(entry: Document) -> Element:
    failure = entry["failure"]
    where = failure["context"].get("where")
    return notice(
        "error",
        "Its last load failed" + (", so the one before still serves" if entry["versions"] else ""),
        element("p", *sentence(failure["message"])),
        element("p.mono.faint", str(where)) if where else None,
        preformatted(failure["source"].strip()) if failure.get("source") else None,
        element("p", element("b", "What to do: "), *sentence(failure["hint"]))
        if failure["hint"]
        else None,
    )


def _figures(requests: Document) -> Element:
    percentiles = {
        f"p{share}": wording.duration(requests[f"p{share}_ns"]) for share in (50, 90, 99)
    }
    has_rate = requests["last_ns"] - requests["first_ns"] > 10**9
    rate = {"Per second": wording.rate(requests["rate"])} if has_rate else {}
    return figures(
        {
            "Requests": f"{requests['count']:,}",
            **rate,
            "Failed": failed_share(requests),
            **percentiles,
        }
    )
