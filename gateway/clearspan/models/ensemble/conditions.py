"""Explains why a condition could not be decided, and blames whoever made its tensor."""

from math import prod

from clearspan_engines.findings.catalogue.configs import ENSEMBLE_CONDITION
from clearspan_engines.findings.catalogue.tensors import OUTPUT_MISSING
from clearspan_engines.findings.finding import Finding

from ...calls import Call
from ...tracing.records import Source
from ..misspelt_outputs import with_misspelling
from .dataflow import BadCondition


def bad_condition(call: Call, fault: BadCondition) -> Finding:
    """Make the finding that ends `call`, which is a call to an ensemble."""
    step, ensemble = fault.node.signature.model, call.model.name
    role = f"the condition `{fault.node.condition}` of step `{step}` in ensemble `{ensemble}`"
    source = _first_source(call, fault.source)
    context = {"model": source.model or ensemble, "tensor": source.tensor, "consumer": step}
    if fault.tensor is None:
        message = f"step `{source.model}` left `{source.tensor}` out, but it is {role}"
        missing = OUTPUT_MISSING(message, f"make `{source.model}` send it every time", **context)
        return with_misspelling(missing, call.record)
    shape = list(fault.tensor.shape)
    if prod(shape) == 1:  # The bytes are of another type than the BOOL that the config declares.
        message = (
            f"step `{source.model}` produced `{source.tensor}` as a value of "
            f"{len(fault.tensor.data)} bytes, but {role} needs a BOOL, which has one"
        )
        hint = f"make `{source.model}` give an array of dtype bool, as with `.astype(bool)`"
        return ENSEMBLE_CONDITION(message, hint, **context).with_status("INTERNAL")
    problem = f"with shape {shape}, which has {prod(shape)} elements, but {role} needs exactly one"
    if source.model:
        message = f"step `{source.model}` produced `{source.tensor}` {problem}"
        hint = f"make `{source.model}` give one value for the whole request"
    else:
        message = f"the request gives input `{source.tensor}` {problem}"
        hint = "send one value for the whole request"
    if call.model.signature.max_batch_size and call.rows > 1:
        hint = f"send one row in each request, since a step runs for all {call.rows} rows or none"
    finding = ENSEMBLE_CONDITION(message, hint, actual_shape=shape, **context)
    return finding.with_status("INTERNAL") if source.model and call.rows == 1 else finding


def _first_source(call: Call, source: Source) -> Source:
    """Follow a tensor to the model that made it, into nested ensembles or out of them."""
    if source.model:
        return call.model.first_source(source, call.step)
    if call.parent and call.origin and (outer := (call.origin.sources or {}).get(source.tensor)):
        return _first_source(call.parent, outer)
    return source
