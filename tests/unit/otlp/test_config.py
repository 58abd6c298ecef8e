"""When export is on, and which healthy requests it takes."""

from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from clearspan.otlp.backlog import ExportBacklog
from clearspan.otlp.config import read_config
from clearspan.otlp.messages import QueuedTrace
from clearspan.otlp.sampling import RatioSampler
from clearspan.tracing.records import Record

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
TRITON = ["mode=opentelemetry"]


def record(span_id="a", trace_id=1):
    return Record(span_id, f"{trace_id:032x}", "http", "", "m", 0, 0, [])


@pytest.mark.parametrize(
    ("flags", "environment", "is_on"),
    [
        ([], {}, False),
        ([], {"OTEL_SERVICE_NAME": "x", "OTEL_TRACES_SAMPLER": "for_another_program"}, False),
        ([], {"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        (["level=TIMESTAMPS"], {}, False),
        ([], ENDPOINT, True),
        ([], {"OTEL_TRACES_EXPORTER": "console, OTLP"}, True),
        (TRITON, {}, True),
        ([], ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (TRITON, {"OTEL_SDK_DISABLED": "TRUE"}, False),
    ],
)
def test_export_is_on_only_when_asked_for(flags, environment, is_on):
    assert (read_config(flags, environment) is not None) == is_on


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "soon"),
        ("OTEL_TRACES_SAMPLER", "jaeger_remote"),
        ("OTEL_TRACES_SAMPLER_ARG", "5"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
    ],
)
def test_a_bad_variable_is_named_and_gives_way_to_its_default(name, value):
    sound = ENDPOINT | ({"OTEL_TRACES_SAMPLER": "traceidratio"} if name.endswith("ARG") else {})

    config = read_config([], sound | {name: value})

    (warning,) = config.ignored
    assert warning.startswith(f"{name} is ignored")
    default = read_config([], sound)
    assert vars(config.sampler) == vars(default.sampler)
    assert replace(config, ignored=(), sampler=default.sampler) == default


@pytest.mark.parametrize("endpoint", ["127.0.0.1:4317", "http://127.0.0.1:port"])
def test_a_bad_endpoint_is_refused_by_name(endpoint):
    with pytest.raises(ValueError, match=r"^OTEL_EXPORTER_OTLP_ENDPOINT: "):
        read_config([], {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})


def test_the_timeout_is_given_in_milliseconds():
    config = read_config([], ENDPOINT | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1500"})
    assert config.timeout_secs == 1.5


@pytest.mark.parametrize(
    "flag",
    [
        "mode=zipkin",
        "opentelemetry,url=ftp://127.0.0.1",
        "opentelemetry,resource=bare",
        "opentelemetry,bsp_schedule_delay=soon",
    ],
)
def test_a_bad_flag_is_named(flag):
    with pytest.raises(ValueError, match=f"^--trace-config {flag.partition('=')[0]}: "):
        read_config([*TRITON, flag], {})


@given(st.floats(0, 1), st.integers(1, 2**128 - 1))
@example(1.0, 2**128 - 1)
@example(0.0, 2**64)
@example(0.5, 2**63)
@example(0.5, 2**63 - 1)
def test_the_ratio_agrees_with_the_sdk(share, trace_id):
    theirs = TraceIdRatioBased(share).should_sample(None, trace_id, "").decision.is_sampled()
    assert RatioSampler(share, follows_parent=False).wants(record(trace_id=trace_id)) == theirs


@given(st.integers(1, 5), st.lists(st.booleans(), max_size=20))
def test_the_backlog_counts_all_that_it_drops_and_keeps_the_notable(limit, notable):
    backlog = ExportBacklog(limit)
    for number, is_notable in enumerate(notable):
        backlog.add(QueuedTrace(record(str(number)), {}, is_notable))
    kept = list(iter(lambda: backlog.take(0), None))

    assert len(kept) + backlog.dropped.total() == len(notable)
    assert sum(trace.is_notable for trace in kept) == min(limit, sum(notable))


def test_a_trace_that_is_always_refused_is_given_up():
    backlog, attempts = ExportBacklog(4), 0
    backlog.add(QueuedTrace(record(), {}, True))
    while trace := backlog.take(0):
        backlog.put_back([trace])
        attempts += 1

    assert (attempts, backlog.dropped["send_failed"]) == (5, 1)
