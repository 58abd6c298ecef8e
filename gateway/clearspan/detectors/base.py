"""The interface of a detector of finished calls."""

from collections.abc import Iterable

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..calls import Call


class CallDetector:
    """Inspects each client's call that ends without an error. One object serves every model."""

    def applies_to(self, signature: Signature) -> bool:
        """Choose the models to watch. This is asked once, when a model loads."""
        return True

    def inspect(self, call: Call) -> Iterable[Finding]:
        """Return warnings about a call. They never fail it, and nor does an exception here.

        A finding with no `model` in its context is given the call's. This runs on the event loop
        before the caller gets its last response, so it must be quick. What there is to see:

        - `call.inputs` has the tensors, and `call.step.children` an ensemble's steps or BLS calls.
        - `call.step.responses` has shapes and sizes, but only for the ends of a long stream.
        - `call.step.end_ns` is still 0. The duration is `monotonic_ns() - call.arrived_ns`.
        """
        raise NotImplementedError
