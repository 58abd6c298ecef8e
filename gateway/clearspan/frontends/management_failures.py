"""Records the management calls that fail, which only their callers would otherwise know of.

Front ends wrap only the calls that change something, or that list the repository. Asking whether
a model is ready, or whether a region exists, is how clients poll, and a "no" is not a fault.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from clearspan_engines.findings.finding import Fault, Finding

from ..repository.registry import Registry


class ManagementFailures:
    """Reports the Fault that ends a management call, and lets it go on to the client."""

    def __init__(self, report: Callable[[Finding], None], registry: Registry) -> None:
        self._report = report
        self._registry = registry

    @contextmanager
    def recorded(self, operation: str) -> Iterator[None]:
        """Wrap one call. `operation` is the name of its gRPC method, whatever the protocol."""
        try:
            yield
        except Fault as fault:
            # A load that has begun has a trace of its own, which holds its failure already.
            entries = self._registry.entries.values()
            if not any(entry.failure is fault.finding for entry in entries):
                self._report(fault.finding.with_context(operation=operation))
            raise
