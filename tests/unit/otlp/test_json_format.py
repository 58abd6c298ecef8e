"""The OTLP JSON that `clearspan trace --otlp` prints."""

import pytest

from clearspan.analysis.documents import trace_document
from clearspan.otlp.json_format import otlp_document
from clearspan.storage.queries import Match
from e2e.stores.samples import record


@pytest.mark.parametrize(
    ("fields", "expected"), [({"tracestate": "a=1,b=2"}, "a=1,b=2"), ({}, None)]
)
def test_every_span_has_the_requests_tracestate(fields, expected):
    trace = trace_document(Match(record(), 0), private=False) | fields

    (group,) = otlp_document(trace, "1")["resourceSpans"]
    assert {span.get("traceState") for span in group["scopeSpans"][0]["spans"]} == {expected}
