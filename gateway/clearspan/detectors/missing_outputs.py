"""Warns when a client's response lacks an output that it was promised."""

from collections.abc import Iterable, Iterator

from clearspan_engines.findings.catalogue import tensors as codes
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..calls import Call
from .base import CallDetector


class MissingOutputs(CallDetector):
    """Blames the model that should have made the output, which may be an ensemble's step."""

    def applies_to(self, signature: Signature) -> bool:
        # A stream's responses need not all have the same outputs.
        return not signature.decoupled

    def inspect(self, call: Call) -> Iterable[Finding]:
        responses, wanted = call.step.responses, call.outputs or call.model.signature.outputs
        if responses and len(responses[-1].outputs) >= len(wanted):
            return ()
        # A misspelt output has been reported already, with better advice.
        if call.model.recorder.models_blamed(codes.OUTPUT_UNDECLARED.name, call.record):
            return ()
        return _missing_outputs(call)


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
        if name not in sent and (made_by := call.model.producer_of(name, call.step)):
            producer, tensor = made_by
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
            yield finding.with_severity("warning")
