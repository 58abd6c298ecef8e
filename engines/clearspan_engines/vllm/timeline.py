"""One request's spans. vLLM's own tracing is not used, since it leaves out aborted requests."""

import os
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from ..sdk import Event, span_event


class Timeline:
    """Collects the times and attributes of one request, and makes its spans at the end."""

    def __init__(self, operation: str, model: str) -> None:
        self._name = "embed" if operation == "embeddings" else "generate"
        self._begun_ns = monotonic_ns()
        self.submitted_ns = 0  # It is set when the prompt goes to the engine.
        # These are vLLM's RequestStateStats by their ids, one for each choice. vLLM updates them in
        # place, from the first token on, with monotonic times.
        self.stats: dict[int, Any] = {}
        self.attributes: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": model,
        }

    def spans(self, error: str) -> Iterator[Event]:
        """Yield the request's span, then one for each phase it reached. The last gets `error`."""
        end_ns, id = monotonic_ns(), os.urandom(8).hex()
        starts = {"tokenize": self._begun_ns}
        attributes = dict(self.attributes)
        if self.submitted_ns:
            starts["pool" if self._name == "embed" else "queue"] = self.submitted_ns
        last_ns = end_ns
        if stats := [each for each in self.stats.values() if each.first_token_ts]:
            starts["prefill"] = int(stats[0].scheduled_ts * 1e9)
            starts["decode"] = first_ns = int(stats[0].first_token_ts * 1e9)
            if not error:  # A wait for a slow reader is not decoding.
                last_ns = int(max(each.last_token_ts for each in stats) * 1e9)
            attributes["gen_ai.latency.time_to_first_token"] = (first_ns - self._begun_ns) / 1e9
            attributes["clearspan.llm.preemptions"] = sum(each.num_preemptions for each in stats)
        yield span_event(self._name, self._begun_ns, end_ns, attributes, error=error, id=id)
        # An engine on another machine has another clock, so each time is held within bounds.
        bounds: list[int] = []
        for start_ns in (*starts.values(), last_ns):
            bounds.append(min(end_ns, max(start_ns, *bounds[-1:], 0)))
        for index, name in enumerate(starts):
            own_error = error if index == len(starts) - 1 else ""
            yield span_event(name, bounds[index], bounds[index + 1], error=own_error, parent=id)
