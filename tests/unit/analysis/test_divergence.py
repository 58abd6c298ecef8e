"""Which tensor `clearspan diff` puts first, when a step failed and several tensors differ."""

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


def counting(text_bytes, counts, code=""):
    text = {"name": "TEXT", "datatype": "BYTES", "shape": [1], "bytes": text_bytes}
    output = {"name": "COUNTS", "datatype": "FP32", "shape": [counts], "bytes": 4 * counts}
    step = span("count", "root", "model", 0, 100, inputs=[text], responses__count=1)
    step["events"].append({"name": "response", "attributes": {"index": 0, "outputs": [output]}})
    step["attributes"]["error.type"] = code
    return trace(step)


@pytest.mark.parametrize("usual_text_bytes", [5, 25, 132])
def test_a_bad_output_leads_a_text_whose_length_differs_by_an_ordinary_amount(usual_text_bytes):
    good, failed = counting(usual_text_bytes, 4), counting(25, 0, "byte_size_mismatch")

    assert diff_document(good, failed)["first"]["subject"] == "COUNTS"


def test_a_text_leads_the_output_that_it_lengthened_if_nothing_failed():
    assert diff_document(counting(25, 4), counting(250, 40))["first"]["subject"] == "TEXT"


@pytest.mark.parametrize(("text_bytes", "counts"), [(0, 0), (10**6, 160_000)])
def test_an_extreme_text_leads_the_bad_output_that_it_caused(text_bytes, counts):
    failed = counting(text_bytes, counts, "byte_size_mismatch")

    assert diff_document(counting(25, 4), failed)["first"]["subject"] == "TEXT"


def test_the_largest_change_in_time_leads_a_small_one_that_came_before_it():
    def timed(waited_ms, total_ms):
        return trace(
            span("m", "root", "model", 0, total_ms, model="m"),
            span("queue", "m", "queue", 0, waited_ms),
            span("execute", "m", "execute", waited_ms, total_ms),
            total_ms=total_ms,
        )

    differences = diff_document(timed(20, 1000), timed(1, 4000))["differences"]

    assert [(each["a"] // 10**6, each["b"] // 10**6) for each in differences] == [
        (980, 3999),
        (20, 1),
    ]
