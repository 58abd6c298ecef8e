"""A trace's spans as a tree, which every view of a trace walks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..tracing.schema import Document

_MAX_DEPTH = 100  # A model can nest its own spans without end, so deeper ones are shown flat.

ODD_SIZE_FACTOR = 2  # Sizes that differ by more than this factor are worth pointing out.


@dataclass(eq=False)
class SpanNode:
    """One span of a trace document, linked to its parent and its children.

    A request's span holds a "model" span for each step, which is one call to one model. A step
    holds its "queue" and "execute" spans, and an ensemble's step holds the steps below it.
    """

    span: Document
    end_ns: int  # For a span that is still running, this is when the trace was read.
    parent: "SpanNode | None" = field(default=None, repr=False)
    children: list["SpanNode"] = field(default_factory=list, repr=False)
    depth: int = 0
    # This is request, model, queue, execute, cold_start, or inner for a worker's own span.
    kind: str = field(init=False)

    def __post_init__(self) -> None:
        self.kind = self.get("span.kind", "inner")

    def get(self, name: str, default: Any = None) -> Any:
        """Return the span's attribute `clearspan.NAME`."""
        return self.span["attributes"].get(f"clearspan.{name}", default)

    @property
    def name(self) -> str:
        return str(self.span["name"])

    @property
    def start_ns(self) -> int:
        return int(self.span["start_ns"])

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def error(self) -> str:
        return str(self.span["attributes"].get("error.type", ""))

    @property
    def is_running(self) -> bool:
        return bool(self.span["status"] == "running")

    @property
    def is_remote(self) -> bool:
        """Whether this is a step that was sent to another server."""
        execute = self.stage("execute")
        return bool(
            execute and (execute.get("batch.reason") == "remote" or execute.stage("request"))
        )

    @property
    def model(self) -> str:
        """The model that this span is part of. The request itself is part of none."""
        if self.kind == "model":
            return self.name
        return self.parent.model if self.parent else ""

    def ancestry(self) -> Iterator["SpanNode"]:
        """Yield this span, and then each one above it."""
        node: SpanNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def call_path(self) -> list[str]:
        """List the models from the outermost down to this span's."""
        return [node.name for node in self.ancestry() if node.kind == "model"][::-1]

    def stage(self, kind: str) -> "SpanNode | None":
        """Return the first child of this kind, such as a step's "queue" span."""
        return next((child for child in self.children if child.kind == kind), None)

    def events(self, name: str) -> list[Document]:
        return [event for event in self.span["events"] if event["name"] == name]

    def walk(self) -> Iterator["SpanNode"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def steps(self) -> list["SpanNode"]:
        return [node for node in self.walk() if node.kind == "model"]

    def futures(self) -> list[Document]:
        """Return each future's last state, with `start_ns`, and `end_ns` once it has ended."""
        futures: dict[int, Document] = {}
        for event in self.events("future"):
            facts = event["attributes"]
            future = futures.setdefault(facts["id"], {"start_ns": event["time_ns"], "end_ns": None})
            future |= facts
            if facts["state"] not in ("created", "running"):
                future["end_ns"] = event["time_ns"]
        return list(futures.values())


def input_bytes(inputs: Sequence[Document]) -> int:
    return sum(tensor["bytes"] for tensor in inputs)


def tree_of(trace: Document) -> SpanNode:
    """Build the tree of a trace document, and return its root."""
    return span_tree(trace["spans"], trace["start_ns"] + trace["duration_ns"], trace["span_id"])


def span_tree(spans: Sequence[Document], now_ns: int, root_id: str) -> SpanNode:
    """Link spans that come in any order. One whose parent is absent hangs from the root."""
    nodes = [SpanNode(span, max(span["start_ns"], span["end_ns"] or now_ns)) for span in spans]
    by_id = {node.span["span_id"]: node for node in reversed(nodes)}
    root = by_id.get(root_id, nodes[0])
    # The request that was asked about may be the remote part of another.
    climbed = {root}
    while (above := by_id.get(root.span["parent_id"])) and above not in climbed:
        climbed.add(root := above)
    below: dict[SpanNode, list[SpanNode]] = {}
    for node in sorted(nodes, key=lambda node: node.start_ns):
        if node is not root:
            below.setdefault(by_id.get(node.span["parent_id"], root), []).append(node)
    pending = [root]
    while pending:
        parent = pending.pop()
        children = below.pop(parent, [])
        for child in children:
            child.parent = _display_parent(child, parent, children)
            child.depth = child.parent.depth + 1
            child.parent.children.append(child)
        pending += children
    return root


def _display_parent(child: SpanNode, parent: SpanNode, siblings: list[SpanNode]) -> SpanNode:
    """Choose the span to hang `child` from.

    A model calls others from its `execute`, so those calls go below that span and count in its
    time. But after a wait in the model's own queue, `execute` begins later than the model did.
    """
    if parent.kind == "model" and child.kind not in ("queue", "execute"):
        execute = next((node for node in siblings if node.kind == "execute"), parent)
        queue = next((node for node in siblings if node.kind == "queue"), parent)
        is_outside = child.start_ns < execute.start_ns or child.end_ns > execute.end_ns
        return parent if is_outside and queue.get("queue.model_queue_waits") else execute
    return parent.parent if parent.parent and parent.depth >= _MAX_DEPTH else parent
