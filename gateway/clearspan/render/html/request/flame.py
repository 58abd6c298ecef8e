"""A flame graph of each sampled step, with a table of its hottest lines."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.profile import profile_summary
from ....analysis.tree import SpanNode
from ....tracing.schema import Document
from ...profile_wording import line_behaviour, sample_extent
from ..components import TableColumn, card, prose, share_with_meter, table
from ..elements import Content, element
from .facts import RequestReport
from .parts import left_out, legend, percentage, step_figure

_MAX_PROFILES = 4
_ROW_HEIGHT = 24
_MIN_SHARE = 0.003
_COLUMNS = (
    TableColumn("Line"),
    TableColumn("What it did"),
    TableColumn("Time", "number"),
    TableColumn("Share", "number"),
)


@dataclass
class _FlameFrame:
    """A frame, with the time of all the stacks that reach it by the same callers."""

    name: str
    place: str = ""
    source: str = ""
    is_own: bool = False
    ns: int = 0
    callees: dict[tuple[str, str], "_FlameFrame"] = field(default_factory=dict)


def profile_section(report: RequestReport) -> Element | None:
    """Draw the longest sampled call of each model, the longest first."""
    sampled = [(step, p) for step in report.root.steps() if (p := profile_summary(step))]
    longest: dict[str, tuple[SpanNode, Document]] = {}
    for step, summary in sorted(sampled, key=lambda pair: -pair[1]["sampled_ns"]):
        longest.setdefault(step.name, (step, summary))
    if not (shown := list(longest.values())[:_MAX_PROFILES]):
        return None
    return card(
        "Profile",
        *(_profile(step, summary) for step, summary in shown),
        left_out(len(sampled) - len(shown), "other sampled call"),
        id="profile",
        note="Each frame stands below its caller, and is as wide as its share of the samples.",
        aside=legend(own="the model's code", library="a library"),
    )


def _profile(step: SpanNode, summary: Document) -> Element:
    caption = sample_extent(summary)
    caption += ", shared with its batch" if summary["shared"] else ""
    root = _merged_stacks(step)
    placed = list(_placed(root, 0, 0, _MIN_SHARE * root.ns))
    flame = element(
        "svg.flame",
        *(_draw_frame(*each, max(1, root.ns)) for each in placed),
        height=_ROW_HEIGHT * (1 + max(depth for _, _, depth in placed)),
        role="group",
        aria_label=f"Flame graph of {step.name}",
    )
    return step_figure(step, caption, flame, table(_COLUMNS, map(_line_cells, summary["lines"])))


def _merged_stacks(step: SpanNode) -> _FlameFrame:
    root = _FlameFrame("all samples")
    for profile in (event["attributes"] for event in step.events("profile")):
        root.ns += profile["wall_ns"]
        for stack in profile["stacks"]:
            caller = root
            for frame in (profile["frames"][index] for index in stack["frames"]):
                new = _flame_frame(frame)
                caller = caller.callees.setdefault((new.name, new.place), new)
                caller.ns += stack["wall_ns"]
    return root


def _flame_frame(frame: Document) -> _FlameFrame:
    """Tell the model's frames apart by line, and a library's only by function."""
    if frame.get("own"):
        place = f"{frame['file']}:{frame['line']}"
        return _FlameFrame(frame["function"], place, frame["source"], is_own=True)
    return _FlameFrame(frame["function"], frame["file"])


def _placed(
    frame: _FlameFrame, start_ns: int, depth: int, min_ns: float
) -> Iterator[tuple[_FlameFrame, int, int]]:
    """Yield each frame that is wide enough to see, with its offset and its depth."""
    yield frame, start_ns, depth
    for callee in sorted(frame.callees.values(), key=lambda callee: -callee.ns):
        if callee.ns >= min_ns:
            yield from _placed(callee, start_ns, depth + 1, min_ns)
        start_ns += callee.ns


def _draw_frame(frame: _FlameFrame, start_ns: int, depth: int, total_ns: int) -> Element:
    took = f"{wording.duration(frame.ns)}, {wording.percent(frame.ns / total_ns)}"
    # HTML can end a label with an ellipsis at any width, which SVG's own text cannot.
    label = element(
        "div.frame.own" if frame.is_own else "div.frame",
        element("b", frame.name),
        element("span", f" {frame.place.rpartition('/')[2]} {frame.source}".rstrip()),
        title=" · ".join(filter(None, (frame.name, frame.place, took, frame.source))),
    )
    return element(
        "foreignObject",
        label,
        x=percentage(start_ns / total_ns),
        y=depth * _ROW_HEIGHT,
        width=percentage(frame.ns / total_ns),
        height=_ROW_HEIGHT,
    )


def _line_cells(line: Document) -> list[Content]:
    source = element("div.mono", line["source"]) if line["source"] else None
    return [
        element("div", source, element("small", line["where"])),
        element("span", *prose(line_behaviour(line))),
        wording.duration(line["ns"]),
        share_with_meter(line["share"], "warning"),
    ]
