"""Works out what each model did, from the server's statistics before and after a measurement."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ..tracing.schema import Document
from .rig import ModelActivity

_COMPUTE_STAGES = ("compute_input", "compute_infer", "compute_output")


@dataclass(frozen=True)
class ServerSample:
    """Each model's running totals at one moment."""

    time_secs: float
    totals: Mapping[str, Counter[str]]


def model_totals(statistics: Iterable[Document]) -> dict[str, Counter[str]]:
    """Add up each model's versions in the answer of the statistics extension."""
    totals: dict[str, Counter[str]] = {}
    for entry in statistics:
        stages, batches = entry["inference_stats"], entry["batch_stats"]
        totals.setdefault(entry["name"], Counter()).update(
            calls=stages["success"]["count"],
            call_ns=stages["success"]["ns"],
            queue_ns=stages["queue"]["ns"],
            rows=entry["inference_count"],
            batches=entry["execution_count"],
            busy_ns=sum(batch[stage]["ns"] for batch in batches for stage in _COMPUTE_STAGES),
        )
    return totals


def model_activities(
    before: ServerSample,
    after: ServerSample,
    entry_model: str,
    concurrency: int,
    workers: Mapping[str, int],
    callees: Mapping[str, Collection[str]],
) -> dict[str, ModelActivity]:
    """Describe each model that ran. `workers` counts the instances of each but the ensembles."""
    used = {name: now - before.totals.get(name, Counter()) for name, now in after.totals.items()}
    elapsed_ns = (after.time_secs - before.time_secs) * 1e9
    ran = {name: used[name] for name in workers if name in used and used[name]["calls"]}

    def callee_share(name: str) -> float:
        called_ns = sum(used[each]["call_ns"] for each in callees.get(name, ()) if each in used)
        return min(1.0, called_ns / max(1, ran[name]["busy_ns"]))

    own_ns = {
        name: it["queue_ns"] + (it["call_ns"] - it["queue_ns"]) * (1 - callee_share(name))
        for name, it in ran.items()
    }
    return {
        name: ModelActivity(
            time_share=own_ns[name] / max(1, sum(own_ns.values())),
            queue_share=min(1.0, it["queue_ns"] / (elapsed_ns * concurrency)),
            busy_share=min(1.0, it["busy_ns"] / (elapsed_ns * max(1, workers[name]))),
            callee_share=callee_share(name),
            # Time spent waiting for a core says nothing of whether the model computes or waits.
            cpu_share=min(1.0, it["cpu_ns"] / max(1, it["busy_ns"] - it["starved_ns"])),
            queue_ns=it["queue_ns"] / it["calls"],
            execution_ns=it["busy_ns"] / max(1, it["batches"]),
            batch_rows=max(1.0, it["rows"] / max(1, it["batches"])),
            call_rows=max(1.0, it["rows"] / it["calls"]),
            calls_per_request=it["calls"] / max(1, used[entry_model]["calls"]),
        )
        for name, it in ran.items()
    }
