"""Which input `clearspan diff` puts first, when a step failed and several inputs differ."""

import pytest

from clearspan.analysis.divergence import diff_document
from unit.analysis.span_builders import span, trace


def request(text_step, text_bytes, ids, code=""):
    inputs = {"tokenize": [], "rank": []}
    inputs[text_step] += [{"name": "TEXT", "datatype": "BYTES", "shape": [1], "bytes": text_bytes}]
    inputs["rank"] += [{"name": "IDS", "datatype": "INT32", "shape": [ids], "bytes": 4 * ids}]
    rank = span("rank", "root", "model", 50, 100, inputs=inputs["rank"])
    rank["attributes"]["error.type"] = code
    return trace(span("tokenize", "root", "model", 0, 50, inputs=inputs["tokenize"]), rank)


@pytest.mark.parametrize(("text_step", "first"), [("tokenize", "IDS"), ("rank", "TEXT")])
def test_a_long_text_leads_only_if_the_failed_step_was_given_it(text_step, first):
    good, failed = request(text_step, 20, 2), request(text_step, 10**6, 3, "execute_raised")

    assert diff_document(good, failed)["first"]["subject"] == first
