"""Checks the `batch_input` and `batch_output` of an ONNX or PyTorch model's config."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Finding

from ...batching.policy import JOINING_ENGINES
from ..config.padding import PAD_PARAMETER, entries
from ..config.schema import FieldPath, Message, type_name
from ..model_source import ModelSource
from .messages import unknown_tensor_hint

# Each item is the field at fault, a problem that completes "model `name` has ...", and a hint.
_Problems = Iterator[tuple[FieldPath, str, str]]


def check_ragged(source: ModelSource) -> Iterator[Finding]:
    if source.engine in JOINING_ENGINES:
        for path, problem, hint in (*_batch_inputs(source), *_batch_outputs(source)):
            yield source.finding(CONFIG_INVALID, path, f"model `{source.name}` has {problem}", hint)


def _batch_inputs(source: ModelSource) -> _Problems:
    taken = {tensor.name for tensor in source.config.input}
    for index, entry in enumerate(source.config.batch_input):
        path = ("batch_input", index)
        yield from _names(source, entry, path)
        if (datatype := type_name(entry.data_type)) not in ("TYPE_INT32", "TYPE_FP32"):
            problem = f"a `batch_input` with {datatype if entry.data_type else 'no data_type'}"
            yield (*path, "data_type"), problem, "write TYPE_INT32 or TYPE_FP32"
        for name in entry.target_name:
            if name in taken:
                hint = "the server makes this tensor, so name it once, and not as an `input`"
                yield (*path, "target_name"), f"a `batch_input` whose name `{name}` is taken", hint
            taken.add(name)


def _batch_outputs(source: ModelSource) -> _Problems:
    config = source.config
    inputs = {tensor.name: tensor for tensor in config.input}
    outputs = {tensor.name: tensor for tensor in config.output}
    padded, taken = dict(entries(config, PAD_PARAMETER)), set()
    for index, entry in enumerate(config.batch_output):
        path = ("batch_output", index)
        yield from _names(source, entry, path)
        followed = inputs.get(entry.source_input[0]) if entry.source_input else None
        if followed is not None and followed.name in padded:
            problem = f"a `batch_output` that follows `{followed.name}`, which is padded"
            yield (*path, "source_input"), problem, "list the output in `CLEARSPAN_TRIM` instead"
        for name in entry.target_name:
            here = (*path, "target_name")
            if name in taken:
                yield here, f"`{name}` as a `batch_output` twice", "keep one of them"
            elif name not in outputs and not source.provisional:
                problem = f"a `batch_output` for `{name}`, which is not an output"
                yield here, problem, unknown_tensor_hint(name, "output", outputs)
            elif name in outputs and followed is not None and followed.dims:
                dims, known = _model_dims(outputs[name]), _model_dims(followed)
                if -1 in dims[len(known) :]:
                    problem = (
                        f"the `batch_output` `{name}` with dims {dims}, but its source "
                        f"`{followed.name}` has only {known}"
                    )
                    yield here, problem, "each -1 takes the source's size there, so fix the others"
            taken.add(name)


def _names(source: ModelSource, entry: Message, path: FieldPath) -> _Problems:
    """Check what both settings have: targets, and one source that every request brings."""
    subject, here = f"a `{path[0]}`", (*path, "source_input")
    inputs = {tensor.name: tensor for tensor in source.config.input}
    if not entry.target_name:
        yield path, f"{subject} with no target_name", "add the tensor's name in the model's file"
    if len(entry.source_input) != 1:
        yield here, f"{subject} with {len(entry.source_input)} source inputs", "give it exactly one"
    elif (name := entry.source_input[0]) not in inputs:
        if not source.provisional:
            problem = f"{subject} whose source `{name}` is not an input"
            yield here, problem, unknown_tensor_hint(name, "input", inputs)
    elif inputs[name].optional:
        hint = "make it required; a request can send it with no elements"
        yield here, f"{subject} whose source `{name}` is optional", hint


def _model_dims(tensor: Message) -> list[int]:
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
