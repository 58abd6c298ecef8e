"""The heat map's section: the map, its markers of changes, and the ways to select a region."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ....analysis.service.selection import Region
from ....render.history_wording import change_lines
from ....render.html.components import card, link, moment, prose
from ....render.html.elements import element
from ....tracing.schema import Document
from ...charts.heat_map import HeatMap
from ...visit import ParameterError, Visit, duration_parameter, time_parameter

REGION_PARAMETERS = ("from", "to", "min", "max", "failed")
# Changes that are nearer than this share of the width share a marker, or their numbers would touch.
_MARKER_SPACING = 0.07
_LINES_PER_MARKER = 2
_FEW_REQUESTS = 100


def region_of(visit: Visit) -> Region | None:
    """Read the selected region from the URL. Raises ParameterError."""
    if not any(map(visit.text, REGION_PARAMETERS)):
        return None
    times = visit.time_ns("from"), visit.time_ns("to")
    durations = visit.duration_ns("min"), visit.duration_ns("max")
    for names, (low, high) in {("from", "to"): times, ("min", "max"): durations}.items():
        if low is not None and high is not None and high <= low:
            raise ParameterError("the selection ends before it begins", *names)
    return Region(*times, *durations, visit.text("failed") == "1")


def selection_url(visit: Visit, region: dict[str, object]) -> str:
    return visit.here(**dict.fromkeys(REGION_PARAMETERS) | region) + "#latency"


def latency_card(visit: Visit, document: Document, figures: Element) -> Element:
    heat_map = HeatMap(document)
    markers = _markers(heat_map, document)
    times_ns = [changes[0]["time_ns"] for changes in markers]
    deploys_ns = [change["time_ns"] for change in document["changes"] if change["changed"]]
    instructions = (
        "Drag over a region to see what its requests share, or use Shift and the arrow keys."
    )
    return card(
        "Latency",
        figures,
        heat_map.draw(times_ns, region_of(visit), selection_url(visit, {})),
        element(
            "div.heat-foot",
            element("p", instructions, id="heat-readout", role="status"),
            heat_map.legend(),
        ),
        element(
            "ol.heat-markers", *(_marker_item(visit, changes, deploys_ns) for changes in markers)
        )
        if markers
        else None,
        id="latency",
        aside=element("span.buttons", *_shortcuts(visit, document["requests"])),
    )


def _shortcuts(visit: Visit, requests: Document) -> Iterator[Element]:
    shares = {"10%": "p90_ns"} | ({"1%": "p99_ns"} if requests["count"] >= _FEW_REQUESTS else {})
    for share, percentile in shares.items():
        # A percentile is right to within 1%, so this keeps the request that stands at it.
        least = duration_parameter(int(float(f"{requests[percentile] * 0.985:.3g}")))
        yield element("a.button", f"Slowest {share}", href=selection_url(visit, {"min": least}))
    if requests["errors"]:
        yield element("a.button", "Failures", href=selection_url(visit, {"failed": 1}))


def _markers(heat_map: HeatMap, document: Document) -> list[list[Document]]:
    """Group the changes that may explain a step in the map, by where they fall on it."""
    first_ns = document["requests"]["first_ns"]
    notable = [
        change
        for change in document["changes"]
        if (change["kind"] != "load" or change["changed"])
        and (change["kind"] != "server_start" or change["time_ns"] > first_ns)
        and 0 <= heat_map.across(change["time_ns"]) <= 1
    ]
    groups: list[list[Document]] = []
    for change in notable:
        across = heat_map.across(change["time_ns"])
        if not groups or across - heat_map.across(groups[-1][0]["time_ns"]) > _MARKER_SPACING:
            groups.append([])
        groups[-1].append(change)
    return groups


def _redeploy_ns(changes: Sequence[Document]) -> int:
    """Return when a server first deployed a model for the second time within one marker, or 0."""
    deployed = set()
    for change in changes:
        if change["changed"]:
            if (change["server"], change["model"]) in deployed:
                return int(change["time_ns"])
            deployed.add((change["server"], change["model"]))
    return 0


def _marker_item(visit: Visit, changes: Sequence[Document], deploys_ns: Sequence[int]) -> Element:
    at_ns = changes[0]["time_ns"]
    # A deploy says more than the restart that came with it.
    lines = sorted(change_lines(changes), key=lambda line: not line.change["changed"])
    text = "; ".join(line.text for line in lines[:_LINES_PER_MARKER])
    text += f"; and {len(lines) - _LINES_PER_MARKER:,} more" if lines[_LINES_PER_MARKER:] else ""
    # The range stops at the deploys on either side, or a rollback would hide what it undid.
    times_ns = {
        "since": max((ns for ns in deploys_ns if ns < at_ns), default=0),
        "from": at_ns,
        "until": _redeploy_ns(changes)
        or min((ns for ns in deploys_ns if ns > changes[-1]["time_ns"]), default=0),
    }
    url = selection_url(visit, {name: time_parameter(ns) for name, ns in times_ns.items() if ns})
    since = link(url, "Compare after with before")
    return element("li", element("span", moment(at_ns), " ", *prose(text), ". ", since))
