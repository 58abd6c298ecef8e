"""Reports batches that failed and were run again one request at a time."""

from collections import Counter
from collections.abc import Sequence
from time import monotonic_ns

from ..findings.catalogue.model_files import BATCH_RERUN, BATCHING_FAILED
from ..findings.catalogue.tensors import TRIM_FAILED
from ..findings.finding import Finding
from ..worker.reporter import Reporter
from ..worker.state import WorkerCall

_INTERVAL_NS = 60 * 10**9


class RerunReporter:
    """Tells a model that cannot batch from a bad request, and reports each once a minute."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._counts: Counter[str] = Counter()
        self._due_ns: dict[str, int] = {}

    def record(
        self, error: Finding, calls: Sequence[WorkerCall], succeeded: Sequence[WorkerCall]
    ) -> None:
        """Count a batch of `calls` that failed with `error`, of which some `succeeded` alone."""
        if not succeeded:  # Each request's own error already says all that there is to say.
            return
        failed = len(calls) - len(succeeded)
        code, now_ns = BATCH_RERUN if failed else BATCHING_FAILED, monotonic_ns()
        self._counts[code.name] += 1
        if now_ns < self._due_ns.get(code.name, 0):
            return
        self._due_ns[code.name] = now_ns + _INTERVAL_NS
        model = self._reporter.model
        if failed:
            outcome = f"because of {failed} of them, so the other {len(succeeded)} ran twice"
            hint = "correct or refuse such requests before they reach this model"
        elif error.code == TRIM_FAILED.name:
            outcome, hint = "and ran again one by one, so batching only costs it time", error.hint
        else:
            outcome = "although each then succeeded alone, so batching only costs it time"
            hint = (
                "export the model with a free batch dimension, in its inner shapes too; until "
                "then, set `max_batch_size: 1`"
            )
            if "CLEARSPAN_PAD" in self._reporter.load.config.get("parameters", ()):
                hint = f"check that the model takes the values in CLEARSPAN_PAD; if it does, {hint}"
        # The message has the library's text last, where --redact looks for it.
        cause = error.message.partition(" with ")[2] if "exception" in error.context else ""
        finding = self._reporter.finding(
            code,
            f"a batch of {len(calls)} requests to model `{model}` failed {outcome}: "
            f"{cause or error.message}",
            hint,
            batches_rerun=self._counts[code.name],
            **{key: error.context.get(key) for key in ("where", "exception", "input_shapes")},
        )
        self._reporter.report(finding, tuple(call.id for call in succeeded))
