"""The interface of a detector of finished calls."""

from collections.abc import Iterable

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..calls import Call


class CallDetector:
    """Inspects each call that ends without an error. One object serves every model."""

    def applies_to(self, signature: Signature) -> bool:
        """Choose the models to watch. This is asked once, when a model loads."""
        return True

    def inspect(self, call: Call) -> Iterable[Finding]:
        """Return what is wrong with the call, whose inputs and whole `step` are still there.

        This runs on the event loop before the caller gets its last response, so it must be quick.
        `call.origin` is None if the call came from a client.
        """
        raise NotImplementedError
