"""Our conversion against the SDK's own tracer, on a model's own span with random attributes."""

import random

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider

from clearspan.otlp.export_spans import RecordConverter
from clearspan_engines.protocol.events import span_event
from e2e.stores.samples import record


def random_value(rng):
    scalar = rng.choice(
        [
            lambda: "".join(rng.choices("aé\n😀", k=rng.randint(1, 9))),
            lambda: rng.random() < 0.5,
            lambda: rng.choice([0, -1, 2**63 - 1, -(2**63), rng.getrandbits(40)]),
            lambda: rng.choice([0.0, float("inf"), rng.random()]),
        ]
    )
    return scalar() if rng.random() < 0.7 else [scalar() for _ in range(rng.randrange(4))]


def ours(attributes):
    made = record()
    made.steps[0].events = [span_event("own", 2, 3, attributes)]
    spans = [span for span in RecordConverter("http").convert(made, {}) if span.name == "own"]
    return encode_spans(spans).resource_spans[0].scope_spans[0].spans[0]


def the_sdks(attributes):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    span = tracer.start_span("own", attributes=attributes | {"clearspan.span.kind": "inner"})
    span.end()
    return encode_spans([span]).resource_spans[0].scope_spans[0].spans[0]


@pytest.mark.parametrize("limits", [{}, {"COUNT": "5", "VALUE_LENGTH": "3"}, {"COUNT": "0"}])
def test_attributes_are_encoded_and_limited_as_by_the_sdk(monkeypatch, limits):
    for name, limit in limits.items():
        monkeypatch.setenv(f"OTEL_SPAN_ATTRIBUTE_{name}_LIMIT", limit)
    rng = random.Random(0)
    for _ in range(30):
        attributes = {f"key{index}": random_value(rng) for index in range(rng.randrange(12))}

        got, expected = ours(attributes), the_sdks(attributes)

        assert list(got.attributes) == list(expected.attributes)
        assert got.dropped_attributes_count == expected.dropped_attributes_count


@pytest.mark.parametrize(("name", "start_ns"), [(7, 2), ("own", -(2**62)), ("own", 2.5)])
def test_a_span_that_would_fail_a_whole_request_is_refused_with_its_own_record(name, start_ns):
    made = record()
    made.steps[0].events = [span_event(name, start_ns, 3, {})]

    with pytest.raises(ValueError, match="does not fit OTLP"):
        RecordConverter("http").convert(made, {})
