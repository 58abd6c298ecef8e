"""Checks what can happen on each branch of an ensemble whose steps have conditions."""

from collections.abc import Iterator, Sequence

from clearspan_engines.findings.catalogue.configs import (
    ENSEMBLE_CONDITION,
    ENSEMBLE_WIRING,
    OUTPUT_UNSET,
)
from clearspan_engines.findings.finding import Finding

from ...models.ensemble.branches import Branches
from ...models.ensemble.graph import Node, producers
from ...models.ensemble.logic import ALWAYS, NEVER, Formula
from ..config.conditions import when_key
from ..config.schema import FieldPath
from ..model_source import ModelSource
from .connections import step_name, step_path
from .mutes import MUTE_PARAMETER


def check_shared_tensors(
    source: ModelSource, nodes: Sequence[Node], branches: Branches
) -> Iterator[Finding]:
    """Report each tensor that two steps make on the same branch."""
    for tensor, makers in producers(nodes).items():
        if overlap := _first_overlap(branches, tensor, makers):
            first, second, both = overlap
            hint = "give them opposite conditions, `TENSOR` and `!TENSOR`, or rename one's output"
            if first.signature.model == second.signature.model:
                hint = "a condition holds for all steps of a model, so wrap one in an ensemble"
            yield source.finding(
                ENSEMBLE_WIRING,
                _output_path(second, tensor),
                f"tensor `{tensor}` of ensemble `{source.name}` has two writers, "
                f"{step_name(source, first)} and {step_name(source, second)}, "
                f"which both run {branches.describe(both)}",
                hint,
                tensor=tensor,
                declared_at=source.where(*_output_path(first, tensor)),
            )


def _first_overlap(
    branches: Branches, tensor: str, makers: Sequence[Node]
) -> tuple[Node, Node, Formula] | None:
    """Find two steps that both make a tensor, and the branches on which they do."""
    logic, made = branches.logic, NEVER
    for second in makers:
        makes = branches.makes(second, tensor)
        # Trying every pair instead would take too long for a cascade of many steps.
        if logic.all_of(made, makes) != NEVER:
            for first in makers:
                if (both := logic.all_of(branches.makes(first, tensor), makes)) != NEVER:
                    return first, second, both
        made = logic.any_of((made, makes))
    return None


def check_coverage(source: ModelSource, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Warn of steps that no branch runs, and of outputs that some branch leaves unset."""
    # An input that only a load would show may be optional, and then its step is not skipped.
    branches, made_by = Branches(nodes, unknown_is_optional=True), producers(nodes)
    dead = [node for node in nodes if branches.runs[node] == NEVER]
    for node in dead:
        if not any(maker in dead for tensor in node.reads for maker in made_by.get(tensor, ())):
            yield _never_runs(source, node)
    for index, output in enumerate(source.config.output):
        if (is_set := branches.is_set(output.name)) == ALWAYS:
            continue
        branch = branches.describe(branches.logic.negate(is_set))
        makers = " or ".join(step_name(source, node) for node in made_by[output.name])
        yield source.finding(
            OUTPUT_UNSET,
            ("output", index),
            f"ensemble `{source.name}` leaves its output `{output.name}` unset {branch}, "
            f"since it comes only from {makers}",
            f"make `{output.name}` on that branch too or, if responses may lack it, add "
            f"`{OUTPUT_UNSET.name}:{output.name}` to the parameter `{MUTE_PARAMETER}`",
            tensor=output.name,
            branch=branch.removeprefix("when "),
        )


def too_many_branches(source: ModelSource) -> Finding:
    return source.finding(
        ENSEMBLE_CONDITION,
        ("ensemble_scheduling",),
        f"the conditions of ensemble `{source.name}` combine in too many ways to be checked",
        "use fewer conditions, or move some of the branches into a Python model",
    )


def _never_runs(source: ModelSource, node: Node) -> Finding:
    model = node.signature.model
    return source.finding(
        ENSEMBLE_CONDITION,
        ("parameters", when_key(model)) if node.condition else step_path(node.position),
        f"{step_name(source, node)} of ensemble `{source.name}` never runs, since no branch "
        + ("meets its condition and " if node.condition else "")
        + "sets all of its required inputs",
        "let both branches make the same tensor, or make the inputs from them `optional`",
        severity="warning",
        step=model,
    )


def _output_path(node: Node, tensor: str) -> FieldPath:
    key = next(key for key, target in node.output_map.items() if target == tensor)
    return step_path(node.position, "output_map", key)
