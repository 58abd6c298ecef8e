"""A trace's spans as a tree, which every view of a trace walks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..tracing.schema import Document

_MAX_DEPTH = 100  # a model can nest its own spans without end; deeper ones are shown flat


@dataclass(eq=False)
class Node:
    span: Document
    end_ns: int  # the moment at which it was read, if it is still running
    parent: "Node | None" = field(default=None, repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)
    depth: int = 0

    def get(self, name: str, default: Any = None) -> Any:
        """The attribute `clearspan.NAME`."""
        return self.span["attributes"].get(f"clearspan.{name}", default)

    @property
    def name(self) -> str:
        return str(self.span["name"])

    @property
    def kind(self) -> str:
        """request, model, queue, execute or inner."""
        return str(self.get("span.kind", "inner"))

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
    def model(self) -> str:
        """The model that this span is part of. The request itself is part of none."""
        return next((node.name for node in self.lineage() if node.kind == "model"), "")

    def lineage(self) -> Iterator["Node"]:
        """This span, and then each one above it."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def call_path(self) -> list[str]:
        return [node.name for node in self.lineage() if node.kind == "model"][::-1]

    def stage(self, kind: str) -> "Node | None":
        return next((child for child in self.children if child.kind == kind), None)

    def events(self, name: str) -> list[Document]:
        return [event for event in self.span["events"] if event["name"] == name]

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def steps(self) -> list["Node"]:
        return [node for node in self.walk() if node.kind == "model"]

    def futures(self) -> list[Document]:
        """Each future's last state, with `start_ns`, and `end_ns` once it has ended."""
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


def tree_of(trace: Document) -> Node:
    return span_tree(trace["spans"], trace["start_ns"] + trace["duration_ns"], trace["span_id"])


def span_tree(spans: Sequence[Document], now_ns: int, root_id: str) -> Node:
    """Spans come in any order. One whose parent is not among them hangs from the root."""
    nodes = [Node(span, max(span["start_ns"], span["end_ns"] or now_ns)) for span in spans]
    by_id = {node.span["span_id"]: node for node in reversed(nodes)}
    root = by_id.get(root_id, nodes[0])
    # The request that was asked about may be the remote part of another.
    climbed = {root}
    while (above := by_id.get(root.span["parent_id"])) and above not in climbed:
        climbed.add(root := above)
    below: dict[Node, list[Node]] = {}
    for node in sorted(nodes, key=lambda node: node.start_ns):
        if node is not root:
            below.setdefault(by_id.get(node.span["parent_id"], root), []).append(node)
    pending = [root]
    while pending:
        parent = pending.pop()
        children = below.pop(parent, [])
        for child in children:
            _attach(child, _holder(child, parent, children))
        pending += children
    return root


def _holder(child: Node, parent: Node, siblings: list[Node]) -> Node:
    """A model's calls to others are made from `execute`, and their time is part of its time."""
    if parent.kind == "model" and child.kind not in ("queue", "execute"):
        return next((node for node in siblings if node.kind == "execute"), parent)
    return parent.parent if parent.parent and parent.depth >= _MAX_DEPTH else parent


def _attach(child: Node, parent: Node) -> None:
    child.parent, child.depth = parent, parent.depth + 1
    parent.children.append(child)
