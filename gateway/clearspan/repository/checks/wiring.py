"""Checks that an ensemble's steps connect, and builds the nodes of its graph.

This module checks each step's maps, and looks for cycles and for streams that cannot be joined.
connections.py checks the tensors between steps. conditions.py and branches.py check steps that run
only on a condition.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError

from clearspan_engines.findings.catalogue.configs import (
    ENSEMBLE_BATCH,
    ENSEMBLE_CYCLE,
    ENSEMBLE_STREAMS,
    ENSEMBLE_WIRING,
    STEP_MISSING,
)
from clearspan_engines.findings.finding import Finding, name_list, near_match
from clearspan_engines.protocol.signature import Signature

from ...models.ensemble.branches import Branches, Clash
from ...models.ensemble.graph import Node, has_branches, in_running_order
from ...models.ensemble.logic import TooManyBranchesError
from ...models.sequence_inputs import sequence_hint
from ..config.conditions import conditions_of, when_key
from ..config.schema import FieldPath
from ..model_source import ModelSource
from .branches import check_coverage, check_shared_tensors, too_many_branches
from .conditions import check_conditions
from .connections import check_connections, step_name, step_path

# This maps the position of each step that is an ensemble with branches to that ensemble's steps.
InnerNodes = Mapping[int, Sequence[Node]]


def nodes_of(
    source: ModelSource, steps: Sequence[Signature | None], inner: InnerNodes | None = None
) -> list[Node]:
    """Make a node for each step, in the config's order. An unknown signature has no tensors."""
    conditions = conditions_of(source.config)
    return [
        Node(
            position,
            signature or Signature(step.model_name, "", {}, {}),
            version="" if step.model_version == -1 else str(step.model_version),
            input_map=dict(sorted(step.input_map.items())),
            output_map=dict(sorted(step.output_map.items())),
            condition=conditions.get(step.model_name),
            inner=(inner or {}).get(position, ()),
        )
        for position, (step, signature) in enumerate(
            zip(source.config.ensemble_scheduling.step, steps, strict=True)
        )
    ]


def check_wiring(
    source: ModelSource, steps: Sequence[Signature | None], inner: InnerNodes
) -> list[Finding]:
    """Find every fault in an ensemble's wiring. `steps` has None for an unknown signature."""
    findings: list[Finding] = []
    nodes = []
    for node, signature in zip(nodes_of(source, steps, inner), steps, strict=True):
        findings += _check_step(source, node)
        if signature:
            # Later checks see the maps as they were meant, so that one slip is reported once.
            input_map = _check_map(source, node, "input", findings)
            output_map = _check_map(source, node, "output", findings)
            node = dataclasses.replace(node, input_map=input_map, output_map=output_map)
            findings += _check_required(source, node)
        nodes.append(node)
    findings += check_connections(source, nodes)
    findings += check_conditions(source, nodes)
    if conditions_of(source.config) or has_branches(nodes):
        findings += _check_branching_flow(source, nodes, findings)
    else:
        findings += _check_flow(source, nodes)
    return findings


def missing_step(
    source: ModelSource,
    position: int,
    known_models: Iterable[str],
    served_versions: Sequence[int] | None,
) -> Finding:
    """Make the finding for a step whose model, or version of that model, does not exist.

    `served_versions` is None if it is the model that does not.
    """
    step = source.config.ensemble_scheduling.step[position]
    name, version, ensemble = step.model_name, step.model_version, f"ensemble `{source.name}`"
    if served_versions is None:
        others = sorted(set(known_models) - {source.name})
        guess = near_match(name, others)
        hint = f"did you mean `{guess}`?" if guess else f"the models are {name_list(others)}"
        hint = hint if others else "add that model, or name the repository that has it as well"
        message = f"{ensemble} has a step for model `{name}`, which is not in the repository"
        if not name:
            message = f"step {position + 1} of {ensemble} has no `model_name`"
        path = step_path(position, "model_name")
        return source.finding(STEP_MISSING, path, message, hint, step=name)
    path = step_path(position, "model_version")
    asked = "the latest version" if version == -1 else f"version {version}"
    if version == 0 and path not in source.text.field_lines:
        asked += " (it has no `model_version`, which means 0)"
    served = ", ".join(map(str, served_versions)) or "none"
    hint = "write `model_version: -1` for the latest"
    if version > 0:
        hint += f", or add version {version} to the folder and the `version_policy` of `{name}`"
    message = f"step `{name}` of {ensemble} asks for {asked}, but the versions served are: {served}"
    return source.finding(STEP_MISSING, path, message, hint, step=name)


def ensemble_cycle(source: ModelSource, chain: Sequence[str]) -> Finding:
    """Make the finding for ensembles that contain each other.

    Each ensemble in `chain` contains the next. The last may repeat an earlier one.
    """
    names = list(chain) or [source.name]
    if names[-1] in names[:-1]:
        names = names[names.index(names[-1]) : -1]
    steps = [step.model_name for step in source.config.ensemble_scheduling.step]
    if source.name in names:
        start = names.index(source.name)
        names = names[start:] + names[:start]
    position = next((index for index, name in enumerate(steps) if name in names), None)
    problem = "contains itself" if source.name in names else "has steps that contain themselves"
    loop = " -> ".join(f"`{name}`" for name in [*names, names[0]])
    return source.finding(
        ENSEMBLE_CYCLE,
        ("ensemble_scheduling",) if position is None else step_path(position, "model_name"),
        f"ensemble `{source.name}` {problem}: {loop}",
        "remove one of these steps; for a loop, use a Python model that calls the others",
    )


def _check_step(source: ModelSource, node: Node) -> Iterator[Finding]:
    step = f"{step_name(source, node)} of ensemble `{source.name}`"
    for field, entries in (("input_map", node.input_map), ("output_map", node.output_map)):
        if not entries:
            hint = f'add `{field} {{ key: "MODEL_TENSOR" value: "ENSEMBLE_TENSOR" }}`'
            message = f"{step} has no `{field}`"
            yield source.finding(ENSEMBLE_WIRING, step_path(node.position), message, hint)
    model, limit = node.signature.model, node.signature.max_batch_size
    wanted = source.config.max_batch_size
    earlier = source.config.ensemble_scheduling.step[: node.position]
    if 0 < limit < wanted and all(other.model_name != model for other in earlier):
        yield source.finding(
            ENSEMBLE_BATCH,
            step_path(node.position, "model_name"),
            f"{step} has max_batch_size {limit}, but the ensemble has {wanted}",
            f"lower the ensemble's `max_batch_size` to {limit}, or raise that of `{model}`",
            step=model,
            declared_at=source.where("max_batch_size"),
        )


def _check_map(
    source: ModelSource, node: Node, side: str, findings: list[Finding]
) -> dict[str, str]:
    """Report the keys that the step's model lacks, and return the map that was likely meant."""
    written = node.input_map if side == "input" else node.output_map
    declared = node.signature.inputs if side == "input" else node.signature.outputs
    meant = dict(written)
    unknown = [key for key in written if key not in declared]
    for key in unknown:
        tensor = written[key]
        unmapped = [name for name in declared if name not in meant]
        required = [name for name in unmapped if not declared[name].optional]
        guess = near_match(key, unmapped)
        if not guess and len(unknown) == len(required) == 1:
            guess = required[0]
        hint = f"the {side}s of `{node.signature.model}` are {name_list(declared)}"
        if tensor in unmapped and _is_swapped(source, node, side, key, tensor):
            hint = "swap key and value: the key is the model's name for the tensor"
            del meant[key]
            meant[tensor] = key
        elif side == "input" and (control := sequence_hint(node.signature, key, guess)):
            hint = control
        elif guess:
            hint = f"did you mean `{guess}`?"
            meant[guess] = meant.pop(key)
        findings.append(
            source.finding(
                ENSEMBLE_WIRING,
                step_path(node.position, f"{side}_map", key),
                f"{step_name(source, node)} of ensemble `{source.name}` maps `{key}`, "
                f"but its model has no such {side}",
                hint,
                tensor=key,
                step=node.signature.model,
            )
        )
    return meant


def _is_swapped(source: ModelSource, node: Node, side: str, key: str, tensor: str) -> bool:
    """Whether the rest of the ensemble knows an entry's key, rather than its value."""
    config = source.config
    names = {declared.name for declared in getattr(config, side)}
    for position, step in enumerate(config.ensemble_scheduling.step):
        if position != node.position:
            other_side = step.output_map if side == "input" else step.input_map
            names.update(other_side.values())
    return key in names or tensor not in names


def _check_required(source: ModelSource, node: Node) -> Iterator[Finding]:
    if not node.input_map or node.input_map.keys() - node.signature.inputs.keys():
        return  # That has been reported, and is likely the same mistake.
    for name, spec in node.signature.inputs.items():
        if not spec.optional and name not in node.input_map:
            yield source.finding(
                ENSEMBLE_WIRING,
                step_path(node.position),
                f"{step_name(source, node)} of ensemble `{source.name}` "
                f"maps nothing to its required input `{name}`",
                f'add `input_map {{ key: "{name}" value: "..." }}`, or make the input `optional`',
                tensor=name,
                step=node.signature.model,
                declared_at=spec.where,
            )


def _check_flow(source: ModelSource, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Report cycles, and then streams."""
    # A tensor with several writers is reported elsewhere; here the first one counts.
    taken = {tensor.name for tensor in source.config.input}
    remaining = []
    for node in nodes:
        remaining.append(_without_outputs(node, taken))
        taken.update(node.output_map.values())
    cycles, remaining = _cut_cycles(source, remaining)
    yield from cycles
    yield from _check_streams(source, remaining, Branches(remaining))


def _check_branching_flow(
    source: ModelSource, nodes: Sequence[Node], known: Sequence[Finding]
) -> list[Finding]:
    """Report cycles, and then the branches' faults, unless a `known` error may be their cause."""
    inputs = {tensor.name for tensor in source.config.input}
    cycles, nodes = _cut_cycles(source, [_without_outputs(node, inputs) for node in nodes])
    if cycles or any(finding.severity == "error" for finding in known):
        return cycles
    try:
        branches = Branches(nodes)
        if overlaps := list(check_shared_tensors(source, nodes, branches)):
            return overlaps
        return [*_check_streams(source, nodes, branches), *check_coverage(source, nodes)]
    except TooManyBranchesError:
        return [too_many_branches(source)]


def _without_outputs(node: Node, tensors: set[str]) -> Node:
    outputs = {key: tensor for key, tensor in node.output_map.items() if tensor not in tensors}
    return dataclasses.replace(node, output_map=outputs)


def _cut_cycles(source: ModelSource, nodes: list[Node]) -> tuple[list[Finding], list[Node]]:
    """Return a finding for each cycle, and the steps outside them, which can still be checked."""
    findings: list[Finding] = []
    while True:
        try:
            in_running_order(nodes)
            return findings, nodes
        except CycleError as error:
            loop: list[Node] = error.args[1]
        findings.append(_step_cycle(source, loop))
        nodes = [node for node in nodes if node not in loop]


def _step_cycle(source: ModelSource, loop: Sequence[Node]) -> Finding:
    """Make the finding for a cycle. In `loop` each step feeds the next, and the first repeats."""
    route, gated = step_name(source, loop[0]), None
    for index in range(1, len(loop)):
        made, reader = loop[index - 1].output_map.values(), loop[index]
        tensor = next(tensor for tensor in reversed(reader.reads) if tensor in made)
        is_input = tensor in reader.input_map.values()
        gated = gated if is_input else (reader, tensor)
        role = "" if is_input else "the condition of "
        route += f" -> `{tensor}` -> {role}{step_name(source, reader)}"
    hint = "feed one of these steps from an ensemble input or from a step outside the cycle"
    if gated:
        reader, tensor = gated
        model = reader.signature.model
        hint = f"`{tensor}` must be known before any step of `{model}` runs, so make it earlier"
    return source.finding(
        ENSEMBLE_CYCLE,
        _read_path(reader, tensor),
        f"the steps of ensemble `{source.name}` form a cycle: {route}",
        hint,
    )


def _read_path(node: Node, tensor: str) -> FieldPath:
    """Return the config path at which a step reads a tensor, as an input or as its condition."""
    for key, read in node.input_map.items():
        if read == tensor:
            return step_path(node.position, "input_map", key)
    return ("parameters", when_key(node.signature.model))


def _check_streams(
    source: ModelSource, nodes: Sequence[Node], branches: Branches
) -> Iterator[Finding]:
    """Report steps that read from two independent streams, whose responses cannot be paired."""
    by_position = {node.position: node for node in nodes}
    clashes: dict[frozenset[int], Clash] = {}
    for clash in branches.trace_streams()[1]:
        clashes.setdefault(clash.positions, clash)
    for node, tensor, positions in clashes.values():
        first, second = (step_name(source, by_position[at]) for at in sorted(positions))
        yield source.finding(
            ENSEMBLE_STREAMS,
            _read_path(node, tensor),
            f"{step_name(source, node)} of ensemble `{source.name}` takes tensors from two "
            f"independent streams, those of {first} and {second}",
            "feed one decoupled step from the other, or join them in one Python model",
            tensor=tensor,
            step=node.signature.model,
        )
