"""Checks the parameters CLEARSPAN_PAD and CLEARSPAN_TRIM."""

from collections.abc import Collection, Iterator

from clearspan_engines.findings.catalogue.configs import (
    CONFIG_INVALID,
    OUTPUT_NOT_TRIMMED,
    SETTING_IGNORED,
)
from clearspan_engines.findings.finding import Finding, clip
from clearspan_engines.protocol.tensors import DTYPES

from ..config.padding import PAD_PARAMETER, TRIM_PARAMETER, encode_element, entries, trims
from ..config.schema import ModelConfig, protocol_type
from ..model_source import PADDING_ENGINES, ModelSource
from .messages import (
    ENSEMBLE_HINT,
    ignored_parameter,
    misspelt_parameters,
    parameter_finding,
    unknown_tensor_hint,
)
from .mutes import MUTE_PARAMETER

_PARAMETERS = (PAD_PARAMETER, TRIM_PARAMETER)
_ELSEWHERE = {
    "ensemble": ENSEMBLE_HINT,
    "remote": "the remote server does the batching; move it to the config there",
}


def check_padding(source: ModelSource) -> Iterator[Finding]:
    given = [key for key in _PARAMETERS if key in source.config.parameters]
    yield from misspelt_parameters(source, _PARAMETERS)
    if not given or not source.engine:
        return
    if source.engine not in PADDING_ENGINES:
        hint = _ELSEWHERE.get(source.engine, "remove it; this engine makes its own batches")
        for key in given:
            yield ignored_parameter(source, key, hint)
        return
    mistakes = [
        parameter_finding(source, CONFIG_INVALID, key, problem, hint)
        for key, problems in ((PAD_PARAMETER, _padded(source)), (TRIM_PARAMETER, _trimmed(source)))
        for problem, hint in problems
    ]
    yield from mistakes
    if PAD_PARAMETER in given:
        yield from _scheduler(source)
        if not mistakes:  # Otherwise a misspelt output would be reported twice.
            yield from _untrimmed(source)


def _padded(source: ModelSource) -> Iterator[tuple[str, str]]:
    """Yield each problem of CLEARSPAN_PAD, with its hint."""
    config = source.config
    inputs = {tensor.name: tensor for tensor in config.input}
    listed = list(entries(config, PAD_PARAMETER))
    if PAD_PARAMETER in config.parameters and not listed:
        yield "is empty", "write `INPUT=VALUE,...`, or remove it"
    seen = set()
    for name, text in listed:
        if text is None:
            yield f"gives `{name}` no value", f"write `INPUT=VALUE,...`, as in `{name}=0`"
        elif name in seen:
            yield f"lists `{name}` twice", "keep one of them"
        elif name not in inputs:
            yield from _unknown(source, "input", name, inputs)
        else:
            dims, datatype = list(inputs[name].dims), protocol_type(inputs[name].data_type)
            if dims and -1 not in dims:
                problem = f"lists `{name}`, whose dims {dims} have no variable dimension"
                yield problem, "write -1 for the dimension that varies, or leave the input out"
            if inputs[name].allow_ragged_batch and (config.batch_input or config.batch_output):
                problem = f"lists `{name}`, which `allow_ragged_batch` flattens"
                yield problem, "remove `allow_ragged_batch` from it, or leave the input out"
            try:
                if datatype in DTYPES:
                    encode_element(text, datatype)
            except ValueError as error:
                problem = f"pads `{name}` with `{clip(text, 80)}`, which does not fit {datatype}"
                yield problem, f"write {error}"
        seen.add(name)


def _trimmed(source: ModelSource) -> Iterator[tuple[str, str]]:
    """Yield each problem of CLEARSPAN_TRIM, with its hint."""
    config = source.config
    inputs = {tensor.name: list(tensor.dims) for tensor in config.input}
    outputs = {tensor.name: list(tensor.dims) for tensor in config.output}
    padded = dict(entries(config, PAD_PARAMETER))
    for name, followed in entries(config, TRIM_PARAMETER):
        if not followed:
            yield f"gives `{name}` no input", "write `OUTPUT=INPUT,...`"
        elif name in inputs and name not in outputs and followed in outputs:
            yield f"has `{name}={followed}` the wrong way round", f"write `{followed}={name}`"
        elif name not in outputs:
            yield from _unknown(source, "output", name, outputs)
        elif followed not in inputs:
            yield from _unknown(source, "input", followed, inputs)
        elif followed not in padded and padded.keys() <= inputs.keys():
            problem = f"cuts `{name}` to the length of `{followed}`, which is not padded"
            yield problem, f"add `{followed}=VALUE` to `{PAD_PARAMETER}`"
    scattered = _batch_outputs(config)
    for name, sources in trims(config).items():
        dims = outputs.get(name)
        earlier_lengths = sum(inputs.get(each, []).count(-1) for each in sources[:-1])
        if dims and -1 not in dims:
            problem = f"lists `{name}`, whose dims {dims} have no variable dimension"
            yield problem, "write -1 for the dimension that varies, or leave the output out"
        elif dims and earlier_lengths >= dims.count(-1):
            problem = f"lists `{name}` {len(sources)} times, but its dims are {dims}"
            yield problem, "list it once, or once for each variable dimension"
        elif name in scattered:
            yield f"lists `{name}`, which is a `batch_output`", "remove one of the two settings"


def _unknown(
    source: ModelSource, side: str, name: str, declared: Collection[str]
) -> Iterator[tuple[str, str]]:
    # Auto-complete may yet add the tensor, though for ONNX only if the config lists none.
    if not source.provisional or (declared and source.engine == "onnx"):
        hint = unknown_tensor_hint(name, side, declared)
        yield f"names `{clip(name, 200)}`, which is not an {side}", hint


def _scheduler(source: ModelSource) -> Iterator[Finding]:
    config = source.config
    if config.HasField("sequence_batching"):
        problem = "cannot be used with `sequence_batching`, since padding would enter the state"
        hint = "remove it, and send the steps of all sequences in one shape"
        yield parameter_finding(source, CONFIG_INVALID, PAD_PARAMETER, problem, hint)
    elif source.provisional:
        return
    elif config.max_batch_size < 2:
        problem = f"has no effect, because `max_batch_size` is {config.max_batch_size}"
        hint = "raise `max_batch_size`, and have `dynamic_batching {}` in the config"
        yield parameter_finding(source, SETTING_IGNORED, PAD_PARAMETER, problem, hint)
    elif not config.HasField("dynamic_batching"):
        problem = "has no effect, because without `dynamic_batching` each request runs alone"
        yield parameter_finding(
            source, SETTING_IGNORED, PAD_PARAMETER, problem, "add `dynamic_batching {}`"
        )


def _untrimmed(source: ModelSource) -> Iterator[Finding]:
    """Warn of each output that may keep padding, or may lose more than that."""
    config = source.config
    lengths = {tensor.name: list(tensor.dims).count(-1) for tensor in config.input}
    first_padded, _ = next(entries(config, PAD_PARAMETER))
    scattered, trimmed = _batch_outputs(config), trims(config)
    for index, tensor in enumerate(config.output):
        name, dims, sources = tensor.name, list(tensor.dims), trimmed.get(tensor.name, ())
        known = sum(lengths.get(each, 0) for each in sources)
        if known >= dims.count(-1) or name in scattered or (sources and not known):
            continue
        if sources:
            problem = f"`{TRIM_PARAMETER}` gives only {known} of those lengths"
            hint = (
                f"list `{name}=INPUT` once for each dimension that follows an input, and write "
                "the size of any other in `dims`"
            )
        else:
            problem = f"is not in `{TRIM_PARAMETER}`, so clients may get it with the padding"
            hint = (
                f"add `{name}={first_padded}` to `{TRIM_PARAMETER}`; if its size does not follow "
                f"an input's, add `{OUTPUT_NOT_TRIMMED.name}:{name}` to `{MUTE_PARAMETER}`"
            )
        message = f"output `{name}` of model `{source.name}` has dims {dims}, but {problem}"
        yield source.finding(OUTPUT_NOT_TRIMMED, ("output", index), message, hint, tensor=name)


def _batch_outputs(config: ModelConfig) -> set[str]:
    return {name for entry in config.batch_output for name in entry.target_name}
