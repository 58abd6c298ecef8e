"""Each model version's counts and times, as Triton's statistics extension defines them.

Updating a dozen totals and three histograms for each call is slow in Python. So a call's times are
only packed into a buffer, and numpy counts the buffer when it is full or when someone reads.
"""

import operator
import struct
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tracing.records import Step
from .histogram import PENDING_LIMIT
from .quantiles import RecentQuantiles
from .timings import Times, Timings

STAGES = ("queue", "compute_input", "compute_infer", "compute_output")
_FAILED = -1
_CALL_FIELDS, _BATCH_FIELDS = 7, 5
_pack_call = struct.Struct(f"{_CALL_FIELDS}l").pack
_pack_batch = struct.Struct(f"{_BATCH_FIELDS}l").pack
_MAX_PENDING_BYTES = PENDING_LIMIT * _CALL_FIELDS * 8


@dataclass(slots=True)
class Statistics:
    """The totals of one model version. They are up to date only after `flushed`."""

    last_inference_wall_ns: int = 0
    last_finished_ns: int = 0
    rows: int = 0
    executions: int = 0
    successes: int = 0
    success_ns: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # The key is Triton's `reason` label.
    failure_ns: int = 0
    queue_ns: int = 0
    compute_input_ns: int = 0
    compute_infer_ns: int = 0
    compute_output_ns: int = 0
    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    load_secs: float = 0.0
    # Each batch size maps to its executions, and then its input, infer and output time.
    batches: dict[int, list[int]] = field(default_factory=dict)
    # If --metrics-config asks for summaries, there is one for "request" and for each of STAGES.
    summaries: dict[str, RecentQuantiles] | None = None
    timings: Timings = field(default_factory=Timings)
    _pending_calls: bytearray = field(default_factory=bytearray)
    _pending_batches: bytearray = field(default_factory=bytearray)

    def record_failure(self, step: Step, finished_ns: int, reason: str) -> None:
        """Count a call that ended with an error. `reason` is Triton's label for it."""
        self.failures[reason] += 1
        if step.queued and not step.begun_ns:
            self.timings.add_unserved_wait(step)
        self.record_success(step, finished_ns, _FAILED)

    def record_success(self, step: Step, finished_ns: int, rows: int) -> None:
        """Count a call whose model finished it at `finished_ns`, having computed so many rows."""
        self._pending_calls += _pack_call(
            step.start_ns,
            step.begun_ns,
            step.called_ns,
            finished_ns,
            step.end_ns,
            step.output_ns,
            rows,
        )
        if len(self._pending_calls) > _MAX_PENDING_BYTES:
            self.flushed()

    def add_batch(
        self, rows: int, begun_ns: int, called_ns: int, returned_ns: int, ended_ns: int
    ) -> None:
        """Count one execution of so many rows."""
        self._pending_batches += _pack_batch(rows, begun_ns, called_ns, returned_ns, ended_ns)
        if len(self._pending_batches) > _MAX_PENDING_BYTES:
            self.flushed()

    def flushed(self) -> "Statistics":
        """Count the calls and batches that are still in the buffers, and return this object."""
        calls, self._pending_calls = self._pending_calls, bytearray()
        batches, self._pending_batches = self._pending_batches, bytearray()
        if calls:
            self._count_calls(np.frombuffer(calls, np.int64).reshape(-1, _CALL_FIELDS))
        if batches:
            self._count_batches(np.frombuffer(batches, np.int64).reshape(-1, _BATCH_FIELDS))
        return self

    def _count_calls(self, table: Times) -> None:
        start, begun, called, finished, end, output_ns, rows = table.T
        self.timings.add_calls(start, begun, finished, end)
        good = rows >= 0
        ran = good & (begun != 0)
        self.successes += int(good.sum())
        self.rows += int(rows[good].sum())
        self.success_ns += int((end - start)[good].sum())
        self.failure_ns += int((end - start)[~good].sum())
        stages = np.stack([begun - start, called - begun, finished - called, output_ns])[:, ran]
        queue_ns, input_ns, infer_ns, all_output_ns = stages.sum(axis=1).tolist()
        self.queue_ns += queue_ns
        self.compute_input_ns += input_ns
        self.compute_infer_ns += infer_ns
        self.compute_output_ns += all_output_ns
        if self.summaries:
            series = [(end - start)[good], *stages]
            for stage, durations in zip(("request", *STAGES), series, strict=True):
                self.summaries[stage].add(durations.tolist())

    def _count_batches(self, table: Times) -> None:
        self.executions += len(table)
        sizes, durations = table[:, 0], np.diff(table[:, 1:])
        for rows in set(sizes.tolist()):
            chosen = durations[sizes == rows]
            added = [len(chosen), *chosen.sum(axis=0).tolist()]
            self.batches[rows] = list(map(operator.add, added, self.batches.get(rows, [0] * 4)))

    def stage_ns(self, stage: str) -> int:
        return self.success_ns if stage == "request" else int(getattr(self, f"{stage}_ns"))

    def document(self, name: str, version: str) -> dict[str, Any]:
        """Return the JSON of the statistics extension."""
        self.flushed()
        computed = self.successes - self.cache_hits
        stages = {stage: _duration(computed, self.stage_ns(stage)) for stage in STAGES}
        stages["queue"]["count"] = self.successes
        return {
            "name": name,
            "version": version,
            "last_inference": self.last_inference_wall_ns // 1_000_000,
            "inference_count": self.rows,
            "execution_count": self.executions,
            "inference_stats": {
                "success": _duration(self.successes, self.success_ns),
                "fail": _duration(self.failures.total(), self.failure_ns),
                **stages,
                "cache_hit": _duration(self.cache_hits, self.cache_hit_ns),
                "cache_miss": _duration(self.cache_misses, self.cache_miss_ns),
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": rows}
                | {stage: _duration(count, ns) for stage, ns in zip(STAGES[1:], times, strict=True)}
                for rows, (count, *times) in sorted(self.batches.items())
            ],
            "memory_usage": [],
        }


def _duration(count: int, ns: int) -> dict[str, int]:
    return {"count": count, "ns": ns}
