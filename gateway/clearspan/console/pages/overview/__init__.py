"""The overview: what needs attention, the latest faults, and a row for every model."""

from ....render.html.elements import element
from ...layout import refreshing
from ...parts import gap_notices, live, live_switch, no_traffic, page_title
from ...recent_answers import RecentAnswers
from ...visit import View, Visit
from .attention import attention_card, faults_card
from .diagnoses import diagnose_some
from .models import filter_form, models_card

_REFRESH_SECS = 5
_DIAGNOSING_REFRESH_SECS = 0.3


def overview_page(visit: Visit, overviews: RecentAnswers, diagnoses: RecentAnswers) -> View:
    inventory = {model["model"]: model for model in visit.reader.get("models")["models"]}
    overview = overviews.of_model(visit, "overview").result()
    # A range that has ended may lie between two bursts of a fault.
    findings = visit.reader.get("findings", bursts=bool(visit.text("until")))
    groups = {group["key"]: group for group in overview["groups"]}
    known = diagnose_some(visit, diagnoses, inventory, groups)
    region = element(
        "div.sections",
        *gap_notices(overview, findings),
        None if groups else no_traffic(visit),
        element(
            "div.pair",
            attention_card(visit, inventory, known),
            faults_card(visit, findings, inventory),
        ),
        models_card(visit, inventory, groups, known.done),
        id="overview",
    )
    can_change = visit.reader.is_live and not visit.text("until")
    is_live = can_change and visit.text("live") != "0"
    if known.remaining:
        region = refreshing(region, visit.here(part="overview"), _DIAGNOSING_REFRESH_SECS)
    else:
        region = live(visit, region, _REFRESH_SECS, is_on=is_live)
    switch = live_switch(visit, is_on=is_live) if can_change else None
    return View("Overview", [page_title("Overview", filter_form(visit), switch), region])
