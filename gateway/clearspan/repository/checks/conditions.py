"""Checks that each parameter CLEARSPAN_WHEN:MODEL names a step, and a tensor that can decide it."""

from collections.abc import Iterator, Sequence

from clearspan_engines.findings.catalogue.configs import ENSEMBLE_CONDITION
from clearspan_engines.findings.finding import Finding, name_list, near_match
from clearspan_engines.protocol.signature import TensorSpec

from ...models.ensemble.graph import Node
from ..config.conditions import WHEN_PARAMETER, conditions_of, when_key
from ..model_source import ModelSource, signature_of
from .connections import step_name
from .messages import ignored_parameter, is_misspelling, parameter_finding


def check_condition_keys(source: ModelSource) -> Iterator[Finding]:
    """Warn of a parameter that is meant as a condition, but is not read as one."""
    for key in sorted(source.parameters):
        name, colon, model = key.partition(":")
        if not (is_misspelling(name, WHEN_PARAMETER) or name.startswith(WHEN_PARAMETER)):
            continue
        if source.engine != "ensemble":
            yield ignored_parameter(source, key, "move it to the config of the ensemble")
        elif name != WHEN_PARAMETER or not colon:
            yield ignored_parameter(source, key, f"did you mean `{when_key(model or 'MODEL')}`?")


def check_conditions(source: ModelSource, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Report conditions that name no step, or whose tensor is not one BOOL."""
    # A tensor has one entry for each maker. Its spec is None if the maker's files do not give it.
    makers: dict[str, list[tuple[str, TensorSpec | None]]] = {
        name: [("the ensemble's input", spec)]
        for name, spec in signature_of(source, version=0).inputs.items()
    }
    for node in nodes:
        for name, tensor in node.output_map.items():
            maker = step_name(source, node), node.signature.outputs.get(name)
            makers.setdefault(tensor, []).append(maker)
    for model, (tensor, _) in conditions_of(source.config).items():
        if model not in source.step_names:
            meant = near_match(model, source.step_names)
            steps = f"the steps are {name_list(source.step_names)}"
            problems = [("names no step", f"did you mean `{when_key(meant)}`?" if meant else steps)]
        elif tensor not in makers:
            problems = [_unknown_tensor(tensor, nodes, list(makers))]
        else:
            problems = [each for maker in makers[tensor] for each in _misfit(tensor, *maker)]
        for problem, hint in problems[:1]:
            yield parameter_finding(source, ENSEMBLE_CONDITION, when_key(model), problem, hint)


def _unknown_tensor(tensor: str, nodes: Sequence[Node], known: Sequence[str]) -> tuple[str, str]:
    hint = f"write `TENSOR` or `!TENSOR`; the ensemble's tensors are {name_list(known)}"
    if not tensor:
        return "names no tensor", hint
    if maker := next((node for node in nodes if tensor in node.signature.outputs), None):
        hint = f"add it to the `output_map` of `{maker.signature.model}`"
        if alias := maker.output_map.get(tensor):
            hint = f"write `{alias}`, which is the ensemble's name for it"
    elif tensor.isidentifier() and (meant := near_match(tensor, known)):
        hint = f"did you mean `{meant}`?"
    return f"names `{tensor}`, which is neither an input nor a tensor that a step makes", hint


def _misfit(tensor: str, owner: str, spec: TensorSpec | None) -> Iterator[tuple[str, str]]:
    """Yield the problem, and its hint, if a tensor can never be a single BOOL."""
    if spec is None or spec.datatype == "INVALID":
        return
    given = f"but {owner} gives `{tensor}` as {spec}"
    if spec.datatype != "BOOL":
        hint = f"make it `TYPE_BOOL` at {spec.where}, or add a step that compares it"
        yield f"needs a BOOL tensor, {given}", hint
    elif any(size not in (-1, 1) for size in spec.shape):
        yield f"needs a tensor with one element, {given}", f"write `dims: [ 1 ]` at {spec.where}"
