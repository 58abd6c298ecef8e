"""Finds what no one worker can see: faults in a whole request, and who made a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from clearspan_engines.checks.growth import SizeSeries
from clearspan_engines.findings.catalogue import tensors as codes
from clearspan_engines.findings.finding import Finding

from ..tracing.records import Source

if TYPE_CHECKING:
    from ..calls import Call


def review(call: Call) -> Iterator[Finding]:
    """For a client's call that ended well."""
    known = {finding.code for finding in call.record.findings or ()}
    if call.model.signature.decoupled:
        if codes.RUNAWAY_GROWTH.name not in known:
            yield from _growth_across_calls(call)
    elif codes.OUTPUT_UNDECLARED.name not in known:
        yield from _missing_outputs(call)


def first_sources(call: Call) -> dict[str, Source]:
    """Who made each input of an ensemble's step, looking into the ensembles among its steps."""
    if call.parent is None or call.origin is None or not call.origin.sources:
        return {}
    ensemble, sources = call.parent.model, {}
    step = ensemble.config.ensemble_scheduling.step[call.origin.position]
    for name, tensor in step.input_map.items():
        producer, output = ensemble.producer_of(tensor)
        if producer is not ensemble:
            sources[name] = Source(producer.name, output)
    return call.origin.sources | sources


def _missing_outputs(call: Call) -> Iterator[Finding]:
    signature, options = call.model.signature, call.options
    sent = {fact[0] for response in call.step.responses for fact in response.outputs}
    # Unless the client names them, which outputs it gets may depend on what it chose to send.
    has_choices = (
        options.parameters
        or options.sequence_id
        or any(spec.optional for spec in signature.inputs.values())
    )
    if sent and has_choices and not call.outputs:
        return
    for name in call.outputs or signature.outputs:
        if name not in sent:
            producer, tensor = call.model.producer_of(name)
            spec = producer.signature.outputs[tensor]
            lacking = "it" if producer is call.model else f"output `{name}` of `{signature.model}`"
            finding = codes.OUTPUT_MISSING(
                f"model `{producer.name}` left its output `{tensor}` out, so the client's "
                f"response lacks {lacking}",
                f"send it every time, with zero elements if need be, or remove it at {spec.where}",
                model=producer.name,
                version=producer.version,
                tensor=tensor,
                declared_at=spec.where,
            )
            finding.severity = "warning"
            yield finding


def _growth_across_calls(call: Call) -> Iterator[Finding]:
    """A step below a stream sees each response as a request of its own."""
    series: dict[str, SizeSeries] = defaultdict(SizeSeries)
    for index, response in enumerate(call.step.responses):
        if response.index != index:  # from here on, some were folded away
            return
        for name, _, _, size in response.outputs:
            if series[name].add(size):
                producer, tensor = call.model.producer_of(name)
                yield series[name].finding(producer.name, tensor, version=producer.version)
