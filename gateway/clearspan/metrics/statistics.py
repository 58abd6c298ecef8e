"""Each model version's counts and times, as Triton's statistics extension defines them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .quantiles import RecentQuantiles
from .timings import Timings

STAGES = ("queue", "compute_input", "compute_infer", "compute_output")


@dataclass(slots=True)
class Statistics:
    last_inference_wall_ns: int = 0
    rows: int = 0
    executions: int = 0
    successes: int = 0
    success_ns: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by Triton's `reason` label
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
    # For each batch size: executions, then input, infer and output time.
    batches: dict[int, list[int]] = field(default_factory=dict)
    # For "request" and each of STAGES, if --metrics-config asks for summaries.
    summaries: dict[str, RecentQuantiles] | None = None
    timings: Timings = field(default_factory=Timings)

    def add_batch(self, rows: int, input_ns: int, infer_ns: int, output_ns: int) -> None:
        self.executions += 1
        totals = self.batches.get(rows) or self.batches.setdefault(rows, [0, 0, 0, 0])
        totals[0] += 1
        totals[1] += input_ns
        totals[2] += infer_ns
        totals[3] += output_ns

    def stage_ns(self, stage: str) -> int:
        return self.success_ns if stage == "request" else int(getattr(self, f"{stage}_ns"))

    def document(self, name: str, version: str) -> dict[str, Any]:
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
