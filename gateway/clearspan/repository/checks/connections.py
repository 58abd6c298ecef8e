"""Checks that each tensor of an ensemble has one writer, and readers that agree with it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.configs import ENSEMBLE_WIRING
from clearspan_engines.findings.catalogue.tensors import DTYPE_MISMATCH, SHAPE_MISMATCH
from clearspan_engines.findings.finding import Finding, name_list, near_match
from clearspan_engines.protocol.signature import TensorSpec, fits
from clearspan_engines.protocol.tensors import Shape, describe

from ...models.ensemble.graph import Node, has_branches
from ..config.conditions import conditions_of
from ..config.schema import FieldPath
from ..model_source import ModelSource, signature_of


@dataclass(frozen=True)
class _TensorEnd:
    """One writer or reader of a tensor."""

    owner: str  # This is the step or the ensemble, as messages name it.
    node: Node | None  # This is None for the ensemble's own input or output.
    path: FieldPath
    spec: TensorSpec | None
    batched: bool

    @property
    def shape(self) -> Shape:
        """The shape between steps, which is inside the ensemble's reshape and outside a step's."""
        if self.spec is None:
            return ()
        inside = self.node is None and self.spec.reshape is not None
        return (self.spec.reshape or ()) if inside else self.spec.shape


_Ends = dict[str, list[_TensorEnd]]  # The keys are the names of tensors.


def step_path(position: int, *fields: str) -> FieldPath:
    """Return the config path of an ensemble's step, or of a field within it."""
    return ("ensemble_scheduling", "step", position, *fields)


def step_name(source: ModelSource, node: Node) -> str:
    """Name a step by its model, and also by its number if several steps use that model."""
    models = [step.model_name for step in source.config.ensemble_scheduling.step]
    name = models[node.position]
    return f"step `{name}`" if models.count(name) == 1 else f"step {node.position + 1} (`{name}`)"


def check_connections(source: ModelSource, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Report tensors with no writer, two writers or no reader, and types or shapes that differ."""
    writers, readers = _tensor_ends(source, nodes)
    conditions = conditions_of(source.config)
    tested = {condition.tensor for condition in conditions.values()}
    unread = [tensor for tensor in writers if tensor not in readers and tensor not in tested]
    unwritten = [tensor for tensor in readers if tensor not in writers]
    # A step that lacks a whole map is reported elsewhere, and explains any loose end here.
    all_mapped = all(node.input_map and node.output_map for node in nodes)
    for tensor, ends in writers.items():
        if len(ends) == 1:
            yield from _disagreements(source, tensor, ends[0], readers.get(tensor, []))
        elif (conditions or has_branches(nodes)) and _are_distinct_steps(ends):
            # branches.py checks that only one of them runs.
            yield from _shared_disagreements(source, tensor, ends, readers.get(tensor, []))
        else:
            yield from (_two_writers(source, tensor, ends[0], second) for second in ends[1:])
    for tensor in unwritten if all(node.output_map for node in nodes) else ():
        reader = readers[tensor][0]
        others = [name for name, ends in writers.items() if ends[0].node is not reader.node]
        loose = [name for name in unread if name in others]
        guess = near_match(tensor, loose) or near_match(tensor, others)
        if len(unwritten) == len(loose) == 1:
            guess = loose[0]
        yield _no_writer(source, tensor, reader, guess, writers)
    # A condition's unknown tensor is reported elsewhere. It may be a misspelling of one that
    # nothing reads, which should then not be reported too.
    all_found = not unwritten and tested <= writers.keys()
    if all_mapped and all_found and not any(_lacks_input(node) for node in nodes):
        for tensor in unread:
            yield _no_reader(source, tensor, writers[tensor][0])


def _tensor_ends(source: ModelSource, nodes: Sequence[Node]) -> tuple[_Ends, _Ends]:
    """Return the writers and the readers of each tensor.

    The ensemble's own inputs write tensors, and its outputs read them.
    """
    own = signature_of(source, version=0)
    writers: _Ends = defaultdict(list)
    readers: _Ends = defaultdict(list)
    for side, ends, specs in (("input", writers, own.inputs), ("output", readers, own.outputs)):
        names = [tensor.name for tensor in getattr(source.config, side)]
        for name, spec in specs.items():
            owner, batched = f"the ensemble's {side}", own.max_batch_size > 0
            ends[name].append(_TensorEnd(owner, None, (side, names.index(name)), spec, batched))
    for node in nodes:
        owner, batched = step_name(source, node), node.signature.max_batch_size > 0
        for field, ends, specs in (
            ("output_map", writers, node.signature.outputs),
            ("input_map", readers, node.signature.inputs),
        ):
            for key, tensor in getattr(node, field).items():
                path = step_path(node.position, field, key)
                ends[tensor].append(_TensorEnd(owner, node, path, specs.get(key), batched))
    return dict(writers), dict(readers)


def _lacks_input(node: Node) -> bool:
    required = (name for name, spec in node.signature.inputs.items() if not spec.optional)
    return any(name not in node.input_map for name in required)


def _are_distinct_steps(ends: Sequence[_TensorEnd]) -> bool:
    return len({end.node for end in ends} - {None}) == len(ends)


def _two_writers(
    source: ModelSource, tensor: str, first: _TensorEnd, second: _TensorEnd
) -> Finding:
    return source.finding(
        ENSEMBLE_WIRING,
        second.path,
        f"tensor `{tensor}` of ensemble `{source.name}` has two writers, "
        f"{first.owner} and {second.owner}",
        "give one of them another name, and use that name where it is read",
        tensor=tensor,
        declared_at=source.where(*first.path),
    )


def _no_writer(
    source: ModelSource, tensor: str, reader: _TensorEnd, guess: str | None, writers: _Ends
) -> Finding:
    ensemble = f"ensemble `{source.name}`"
    if reader.node is None:
        message = f"no step of {ensemble} writes its output `{tensor}`"
    else:
        message = f"{reader.owner} of {ensemble} reads `{tensor}`, which nothing writes"
    hint = f"make it the value of an `output_map`; the tensors written are {name_list(writers)}"
    declared_at = None
    if guess:
        message += f"; the nearest is `{guess}`, from {writers[guess][0].owner}"
        hint = f"if `{tensor}` and `{guess}` are the same tensor, give them the same name"
        declared_at = source.where(*writers[guess][0].path)
    return source.finding(
        ENSEMBLE_WIRING,
        reader.path,
        message,
        hint,
        tensor=tensor,
        near_match=guess,
        declared_at=declared_at,
    )


def _no_reader(source: ModelSource, tensor: str, writer: _TensorEnd) -> Finding:
    return source.finding(
        ENSEMBLE_WIRING,
        writer.path,
        f"nothing in ensemble `{source.name}` reads `{tensor}`, from {writer.owner}",
        "map it to a step's input or an ensemble output, or remove it",
        severity="warning",
        tensor=tensor,
    )


def _disagreements(
    source: ModelSource, tensor: str, writer: _TensorEnd, readers: Sequence[_TensorEnd]
) -> Iterator[Finding]:
    given = writer.spec
    for reader in readers:
        wanted = reader.spec
        if not (given and wanted and _is_complete(writer) and _is_complete(reader)):
            continue
        if given.datatype != wanted.datatype:
            code, field = DTYPE_MISMATCH, "data_type"
        elif not _shapes_agree(writer, reader):
            code, field = SHAPE_MISMATCH, "dims"
        else:
            continue
        produced = describe(given.datatype, writer.shape)
        expected = describe(wanted.datatype, reader.shape)
        hint = f"make `{field}` agree in {given.where} and {wanted.where}"
        if field == "dims" and (writer.batched or reader.batched):
            hint += "; `max_batch_size` above 0 puts a -1 before `dims`"
        yield source.finding(
            code,
            reader.path,
            f"in ensemble `{source.name}`, {writer.owner} gives `{tensor}` as {produced}, "
            f"but {reader.owner} takes {expected}",
            hint,
            tensor=tensor,
            declared_at=wanted.where,
        )


def _shared_disagreements(
    source: ModelSource, tensor: str, writers: Sequence[_TensorEnd], readers: Sequence[_TensorEnd]
) -> Iterator[Finding]:
    """Report the writers of one tensor that do not fit its readers, at the one that is odd.

    Writers may differ in a size that all readers leave free.
    """
    misfits = [next(_disagreements(source, tensor, each, readers), None) for each in writers]
    pairs = list(zip(writers, misfits, strict=True))
    fitting = next((each for each, misfit in pairs if each.spec and misfit is None), None)
    for writer, misfit in pairs:
        if misfit and fitting and fitting.spec:
            agreed = describe(fitting.spec.datatype, fitting.shape)
            line = source.text.line_of(writer.path)
            yield replace(
                misfit.with_context(where=source.text.place(line)),
                message=f"{misfit.message}, and {fitting.owner} gives {agreed}",
                source=source.text.excerpt(line),
            )
        elif misfit:
            yield misfit
            return


def _is_complete(end: _TensorEnd) -> bool:
    """Whether a tensor has a type and dims. If not, its own model has a finding already."""
    spec = end.spec
    return spec is not None and spec.datatype != "INVALID" and len(spec.shape) > end.batched


def _shapes_agree(writer: _TensorEnd, reader: _TensorEnd) -> bool:
    """Whether the shapes match, either whole or without their batch dimensions."""
    return fits(writer.shape, reader.shape) or fits(
        writer.shape[writer.batched :], reader.shape[reader.batched :]
    )
