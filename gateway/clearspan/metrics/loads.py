"""The metrics that say what is deployed, since when, and what failed to load."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

ModelKind = Literal["local", "ensemble", "remote"]


class Deployment(NamedTuple):
    """One serving version of a model."""

    model: str
    version: str
    kind: ModelKind
    target: str  # This is the model's name on the server that runs it.
    digest: str
    loaded_at: float  # This is in seconds since the epoch.


def load_families(deployed: Sequence[Deployment], failed: Mapping[str, bool]) -> Iterator[Metric]:
    """`failed` says of each model that should be serving whether its last load failed."""
    info = GaugeMetricFamily(
        "clearspan_model_info",
        "Each serving version, with its kind and its name on the server that runs it",
        labels=("model", "version", "kind", "target"),
    )
    loaded = GaugeMetricFamily(
        "clearspan_model_loaded_timestamp_seconds",
        "When this config and code began to serve",
        labels=("model", "version", "digest"),
    )
    for each in deployed:
        info.add_metric((each.model, each.version, each.kind, each.target), 1)
        loaded.add_metric((each.model, each.version, each.digest), each.loaded_at)
    failures = GaugeMetricFamily(
        "clearspan_model_load_failed",
        "Whether the last load failed, even if an earlier one still serves",
        labels=("model",),
    )
    for model, has_failed in failed.items():
        failures.add_metric((model,), has_failed)
    yield from (info, loaded, failures)
