"""vLLM's metric families, from the worker's registry to both of Prometheus's text formats."""

from types import SimpleNamespace

import prometheus_client
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, parser
from prometheus_client.openmetrics import parser as strict_parser

from clearspan.metrics.custom import CustomMetrics
from clearspan.metrics.merge import merge_families
from clearspan.metrics.text import render
from clearspan_engines.protocol import queries
from clearspan_engines.vllm.metrics import EngineStats

OURS = {"model": "llm", "version": "1", "model_instance": "llm_0"}
LABELS = OURS | {"model_name": 'or"g/name', "engine": "0"}


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    """A registry that is filled as vLLM fills the default one."""
    registry = CollectorRegistry()
    monkeypatch.setattr(prometheus_client, "REGISTRY", registry)

    def series(kind, name, **more):
        family = kind(name, 'A "text".', ["model_name", "engine"], registry=registry, **more)
        return family.labels(LABELS["model_name"], "0")

    series(Counter, "vllm:prompt_tokens").inc(5)
    series(Histogram, "vllm:inter_token_latency_seconds", buckets=[0.01, 1]).observe(0.5)
    series(Histogram, "vllm:iteration_tokens_total", buckets=[8]).observe(3)
    series(Histogram, "vllm:request_queue_time_seconds", buckets=[0.3, 120])
    series(Counter, "http_requests").inc()
    Gauge("vllm:cache_config_info", "", ["engine"], registry=registry).labels("0").set(1)


def engine(instance="llm_0", device_id=0, published=True):
    load = SimpleNamespace(model="llm", version="1", instance=instance, device_id=device_id)
    stats = EngineStats(SimpleNamespace(load=load, log=lambda *_: None))
    if published:
        stats.publish()
    return stats


def declared(name, kind, labels):
    """The metrics of a Python model that has one series, whose value is 0."""
    custom = CustomMetrics()
    custom.handle("model", queries.DeclareMetricFamily(name, "Its own.", kind))
    buckets = [2.0] if kind == "histogram" else None
    custom.handle("model", queries.DeclareMetricSeries(name, labels, buckets))
    return custom.families()


def scrape(*engines, own=(), clashes=None):
    """The samples of a page, which must be the same in both formats."""
    from_engines = [family for stats in engines for family in stats.families()]
    families = merge_families(own, from_engines, pytest.fail if clashes is None else clashes.append)
    plain = parser.text_string_to_metric_families(render(families).decode())
    strict = strict_parser.text_string_to_metric_families(
        render(families, open_metrics=True).decode() + "# EOF\n"
    )
    samples = [sample[:3] for family in strict for sample in family.samples]
    assert samples == [sample[:3] for family in plain for sample in family.samples]
    return samples


def named(samples, name):
    return [(labels, value) for found, labels, value in samples if found == name]


def test_every_family_of_vllms_has_its_labels_and_ours():
    samples = scrape(engine())

    assert named(samples, "vllm:prompt_tokens_total") == [(LABELS, 5)]
    assert named(samples, "vllm:iteration_tokens_total_sum") == [(LABELS, 3)]
    assert named(samples, "vllm:cache_config_info") == [(LABELS, 1)]
    assert not [name for name, *_ in samples if name.endswith("_created") or "http" in name]


def test_the_gaps_between_tokens_also_have_tritons_name():
    samples = scrape(engine())

    buckets = named(samples, "vllm:time_per_output_token_seconds_bucket")
    assert buckets == named(samples, "vllm:inter_token_latency_seconds_bucket")
    assert [value for _, value in buckets] == [0, 1, 1]


def test_queue_time_has_vllms_bounds_and_the_short_ones():
    stats = engine()
    waits = [SimpleNamespace(queued_time=secs) for secs in (0.004, 0.28, 100)]
    stats.record(None, SimpleNamespace(finished_requests=waits))

    buckets = named(scrape(stats), "vllm:request_queue_time_seconds_bucket")
    counts = {labels.pop("le"): value for labels, value in buckets}
    assert {"0.001": 0, "0.005": 1, "0.25": 1, "0.3": 2, "120.0": 3}.items() <= counts.items()
    assert all(labels == LABELS for labels, _ in buckets)


def test_statistics_of_an_unknown_shape_leave_vllms_own_family():
    stats = engine()
    stats.record(None, object())

    buckets = named(scrape(stats), "vllm:request_queue_time_seconds_bucket")
    assert [labels["le"] for labels, _ in buckets] == ["0.3", "120.0", "+Inf"]


def test_an_engine_that_does_not_publish_still_notes_its_steps():
    stats = engine(published=False)
    stats.record(None, None)

    assert stats.families() == []
    assert stats.stepped_ns > 0


def test_instances_share_a_family_and_no_series_is_written_twice():
    samples = scrape(engine(), engine(device_id=1), engine())

    series = named(samples, "vllm:prompt_tokens_total")
    assert [labels["model_instance"] for labels, _ in series] == ["llm_0", "llm_0_gpu1"]


@pytest.mark.parametrize(
    ("name", "kind", "sample", "value"),
    [
        ("vllm:prompt_tokens_total", "counter", "vllm:prompt_tokens_total", 5),
        ("vllm:iteration_tokens_total", "histogram", "vllm:iteration_tokens_total_count", 1),
    ],
)
def test_a_python_models_family_of_the_same_type_is_shared(name, kind, sample, value):
    apart = scrape(engine(), own=declared(name, kind, {"model": "own"}))
    same = scrape(engine(), own=declared(name, kind, LABELS))

    assert named(apart, sample) == [({"model": "own"}, 0), (LABELS, value)]
    assert named(same, sample) == [(LABELS, 0)]


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("vllm:prompt_tokens_total", "vllm:prompt_tokens_total"),
        ("vllm:prompt_tokens", "vllm:prompt_tokens_total"),
        ("vllm:iteration_tokens_total_count", "vllm:iteration_tokens_total"),
    ],
)
def test_a_python_models_family_of_another_type_keeps_its_name(name, left_out):
    clashes = []
    samples = scrape(engine(), own=declared(name, "gauge", {}), clashes=clashes)

    assert clashes == [left_out]
    assert named(samples, name) == [({}, 0)]
    assert named(samples, "vllm:cache_config_info") == [(LABELS, 1)]
