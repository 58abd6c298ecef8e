"""When tensors in JSON are worth a warning."""

import pytest

from clearspan.detectors.json_tensors import JsonTensors, measure_conversion
from clearspan.frontends.inference import RequestedOutput
from clearspan.frontends.kserve_http.infer_format import json_outputs
from clearspan_engines.protocol.tensors import Tensor
from harness.scripted_model import signature

MS = 10**6
IMAGE = Tensor("IMAGE", "FP32", (3, 224, 224), b"")


def inspect(detector, json_ms=30, total_ms=50, *, at_secs=0, is_input=True, has_binary_form=True):
    tensors = [Tensor("SCALE", "FP32", (1,), b""), IMAGE]
    conversion = measure_conversion(tensors, json_ms * MS, is_input=is_input)
    start_ns = at_secs * 10**9
    times = start_ns, start_ns + total_ms * MS
    return detector.inspect(signature(), (conversion,), *times, has_binary_form=has_binary_form)


def test_the_third_costly_request_is_flagged_and_then_one_a_minute():
    detector = JsonTensors()

    found = {secs: finding for secs in range(100) if (finding := inspect(detector, at_secs=secs))}

    assert list(found) == [2, 62]
    assert "30 ms of its 50 ms" in found[2].message
    assert found[2].context["tensor"] == "IMAGE"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "binary_data_size"),
        ({"is_input": False}, "binary_data_output"),
        ({"has_binary_form": False}, "call `infer`"),
    ],
)
def test_the_hint_fits_the_direction_and_the_route(options, advice):
    detector = JsonTensors()

    *_, finding = [inspect(detector, **options) for _ in range(3)]

    assert advice in finding.hint


@pytest.mark.parametrize(
    "times_ms",
    [
        pytest.param([(30, 1000)], id="a slow model"),
        pytest.param([(3, 4)], id="quick anyway"),
        pytest.param([(900, 1200), (900, 1200), (10, 300)], id="now and then"),
    ],
)
def test_json_that_costs_little_is_not_reported(times_ms):
    detector = JsonTensors()

    assert not any(inspect(detector, *times) for times in times_ms * 10)


@pytest.mark.parametrize(("datatype", "count"), [("FP32", 40_000), ("BYTES", 10**6)])
def test_small_tensors_and_strings_are_not_measured(datatype, count):
    assert measure_conversion([Tensor("X", datatype, (count,), b"")], 10**9, is_input=True) is None


@pytest.mark.parametrize(
    ("wanted", "is_binary_by_default", "is_json"),
    [
        (RequestedOutput(), False, True),
        (RequestedOutput(binary=False), True, True),
        (RequestedOutput(), True, False),
        (RequestedOutput(binary=True), False, False),
        (RequestedOutput(shared_memory=("a slice",)), False, False),
    ],
)
def test_only_outputs_that_go_as_json_count(wanted, is_binary_by_default, is_json):
    assert json_outputs([IMAGE], {"IMAGE": wanted}, is_binary_by_default) == [IMAGE] * is_json
