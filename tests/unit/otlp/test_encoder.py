"""Our OTLP encoder against the SDK's, on a model's own span with random attributes."""

import random

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider

from clearspan.otlp.encoder import Encoder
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
    return next(span for span in Encoder("http").spans(made, {}) if span.name == "own")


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
