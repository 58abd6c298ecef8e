"""Writes grafana/*.json from boards.py: `python dashboards/generate.py [--check]`."""

import sys
from pathlib import Path
from string import ascii_uppercase

from boards import BOARDS, Board, Figure, Panel
from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as choices
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from promql import SERVERS, deploys

FOLDER = Path(__file__).parent / "grafana"
SOURCE = choices.DataSourceRef("prometheus", "${datasource}")
GRID_COLUMNS = 24
FIRST_FIGURE_ID = 101  # Alerts link to the panels by their IDs, which count from 1.


def build_board(board: Board) -> dashboard.Dashboard:
    siblings = dashboard.DashboardLink("clearspan").type(DashboardLinkType.DASHBOARDS)
    builder = (
        dashboard.Dashboard(f"clearspan: {board.title}")
        .uid(f"clearspan-{board.name}")
        .description(board.description)
        .tags(["clearspan"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(siblings.tags(["clearspan"]).include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("job", "clearspan_model_up"))
        .with_variable(_variable("instance", 'clearspan_process_start_time_seconds{job=~"$job"}'))
        .with_variable(_variable("model", f"clearspan_model_up{{{SERVERS}}}"))
        .annotation(_deploy_annotation())
    )
    for number, figure in enumerate(board.figures, FIRST_FIGURE_ID):
        builder.with_panel(_build_figure(number, figure).span(GRID_COLUMNS // len(board.figures)))
    for number, panel in enumerate(board.panels, 1):
        builder.with_panel(_build_panel(number, panel))
    return builder


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def _deploy_annotation() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Deploys")
        .datasource(SOURCE)
        .enable(True)
        .icon_color("purple")
        .expr(deploys())
        .use_value_for_time(True)
        .title_format("{{model}} v{{version}} began to serve")
        .text_format("Its config and code have the hash {{digest}}.")
    )


def _build_figure(number: int, figure: Figure) -> stat.Panel:
    steps = [Threshold(None, "text"), *([Threshold(1, "red")] if figure.is_fault else [])]
    query = prometheus.Dataquery().ref_id("A").datasource(SOURCE).instant()
    return (
        stat.Panel()
        .id(number)
        .title(figure.title)
        .description(figure.description)
        .datasource(SOURCE)
        .height(4)
        .unit(figure.unit)
        .graph_mode(choices.BigValueGraphMode.NONE)
        .color_mode(choices.BigValueColorMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(query.expr(figure.query).legend_format(figure.title).exemplar(False))
    )


def _build_panel(number: int, panel: Panel) -> heatmap.Panel | timeseries.Panel:
    builder = _heatmap(panel) if panel.is_heatmap else _lines(panel)
    builder.id(number).title(panel.title).description(panel.description)
    builder.datasource(SOURCE).span(12).height(9)
    for letter, (legend, expression) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).datasource(SOURCE).range()
        # The queries of a panel share their exemplars, so one asks for them.
        query.expr(expression).legend_format(legend).exemplar(panel.exemplars and letter == "A")
        builder.with_target(query.format(PromQueryFormat.HEATMAP) if panel.is_heatmap else query)
    return builder


def _lines(panel: Panel) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(choices.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(choices.TooltipDisplayMode.MULTI)
    return (
        timeseries.Panel()
        .unit(panel.unit)
        .min(0)
        .fill_opacity(10)
        .legend(legend.display_mode(choices.LegendDisplayMode.LIST))
        .tooltip(tooltip.sort(choices.SortOrder.DESCENDING))
    )


def _heatmap(panel: Panel) -> heatmap.Panel:
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues").steps(64)
    return (
        heatmap.Panel()
        .calculate(False)
        .y_axis(heatmap.YAxisConfig().unit(panel.unit))
        .color(colors)
        .exemplars_color("rgba(255,0,255,0.7)")
    )


def main(check: bool) -> None:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    wanted = {f"{b.name}.json": encoder.encode(build_board(b).build()) + "\n" for b in BOARDS}
    if not check:
        for name, text in wanted.items():
            (FOLDER / name).write_text(text)
    if wanted != {path.name: path.read_text() for path in FOLDER.glob("*.json")}:
        sys.exit(
            f"{FOLDER} differs from boards.py; run {__file__}, and delete what it did not write"
        )


if __name__ == "__main__":
    main(check=sys.argv[1:] == ["--check"])
