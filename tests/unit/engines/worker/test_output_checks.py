"""The checks that each response gets at its producer."""

import numpy as np
import pytest

from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import DTYPES, has_nan, narrow_to_bf16, widen_bf16
from clearspan_engines.worker import output_checks
from clearspan_engines.worker.detectors.base import OutputDetector
from clearspan_engines.worker.output_checks import OutputChecker
from clearspan_engines.worker.state import NamedArray
from harness.fake_worker import FakeWorker


def warnings_for(arrays, datatype, shape=(-1,), *, rows=0, decoupled=False, names=("OUT",)):
    specs = {name: TensorSpec(name, datatype, shape) for name in names}
    worker = FakeWorker(max_response_bytes=4096)
    worker.state.signature = Signature("m", "1", {}, specs, 8 if rows else 0, decoupled)
    (call,) = worker.execute(1)
    call.rows = rows
    arrays = arrays if isinstance(arrays, dict) else {"OUT": arrays}
    warnings = []
    checker = OutputChecker(worker.state, worker.reporter, worker.values)
    checker.check(call, [NamedArray(*named) for named in arrays.items()], warnings)
    return [warning.code for warning in warnings]


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
@pytest.mark.parametrize(("odd", "codes"), [(np.nan, ["nan_output"]), (-np.inf, []), (np.inf, [])])
def test_nan_is_found_in_every_float_type_but_infinity_is_allowed(datatype, odd, codes):
    values = np.array([np.inf, 1, odd, 3])
    array = narrow_to_bf16(values) if datatype == "BF16" else values.astype(f"float{datatype[2:]}")

    assert warnings_for(array, datatype) == codes


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
def test_the_search_for_nan_agrees_with_numpy_on_any_bits_size_and_layout(datatype):
    rng, dtype, seen = np.random.default_rng(0), DTYPES[datatype], set()
    for _ in range(2000):
        size = rng.choice([0, 1, 2, 5, 300, 600]) * dtype.itemsize
        array = rng.choice(np.uint8([0, 1, 0x7B, 0x7C, 0x7F, 0x80, 0xF0, 0xFF]), size).view(dtype)
        array = array[:: rng.choice([1, -1, 2])]
        expected = np.isnan(widen_bf16(array.copy()) if datatype == "BF16" else array).any()
        if datatype != "BF16" and rng.random() < 0.3:
            array = array.astype(dtype.newbyteorder())

        assert has_nan(array, datatype) == expected
        seen.add(expected)
    assert seen == {False, True}


@pytest.mark.parametrize(
    ("elements", "is_loss"),
    [
        ([np.int32([7, 1, 0]).tobytes()], True),
        ([np.uint16([7, 300]).tobytes(), np.uint16([9, 5]).tobytes()], True),
        ([np.float32([1.5, 2.5]).tobytes(), np.float32([1.5, 0]).tobytes()], True),
        ([np.float32([1.5, 2.5]).tobytes()] * 2, False),
        ([b"", b"short", "längér".encode()], False),
        ([b"\xe2\x96", b"\x81the", b"\xf0"], False),  # tokens that split characters
        ([b"\xff\xd8\0\0\0\xff\xd9", b"\xff\xd8\0\xff\xd9"], False),  # as JPEG files end
    ],
)
def test_only_packed_data_is_said_to_lose_its_trailing_zeros(elements, is_loss):
    assert warnings_for(np.array(elements), "BYTES") == ["bytes_truncated"] * is_loss
    assert warnings_for(np.array(elements, object), "BYTES") == []


@pytest.mark.parametrize(
    ("array", "code"),
    [
        (np.zeros((2, 3)), "dtype_mismatch"),
        (np.zeros((2, 4), np.float32), "shape_mismatch"),
        (np.zeros(3, np.float32), "shape_mismatch"),
        (np.zeros((2, 0), np.float32), "byte_size_mismatch"),
        (np.zeros((1, 3), np.float32), "batch_rows_mismatch"),
    ],
)
def test_a_tensor_that_is_off_but_can_be_delivered_gets_a_warning(array, code):
    assert warnings_for(array, "FP32", (-1, 3), rows=2) == [code]


@pytest.mark.parametrize(
    ("array", "code"),
    [(np.zeros(2, complex), "dtype_mismatch"), (np.zeros(2000, np.float32), "response_too_large")],
)
def test_one_that_cannot_is_an_error(array, code):
    with pytest.raises(Fault) as caught:
        warnings_for(array, "FP32")

    assert caught.value.finding.code == code


@pytest.mark.parametrize(
    ("sent", "decoupled", "is_flagged"),
    [
        (["boxes", "score"], True, True),
        (["boxes", "confidence"], False, True),
        (["boxes", "confidence"], True, False),
        (["boxes", "scores", "score"], False, False),
    ],
)
def test_an_extra_output_is_flagged_only_in_place_of_a_missing_one(sent, decoupled, is_flagged):
    arrays = dict.fromkeys(sent, np.zeros(1))

    codes = warnings_for(arrays, "FP64", decoupled=decoupled, names=("boxes", "scores"))

    assert codes == ["output_undeclared"] * is_flagged


def test_a_new_detector_needs_only_a_line_in_the_list(monkeypatch):
    """The worker picks it by datatype, and adds the model, the tensor and the line."""

    class ZeroDetector(OutputDetector):
        datatypes = ("INT32",)

        def inspect(self, output):
            return None if output.array.any() else NAN_OUTPUT(f"{output.subject} is zero", "fix it")

    monkeypatch.setattr(output_checks, "OUTPUT_DETECTORS", [ZeroDetector])
    worker = FakeWorker()
    output = NamedArray("OUT", np.int32([0]), ("/m/1/model.py", 9))

    worker.responder.answer(*worker.execute(1), [output])

    (warning,) = worker.responses()[0].warnings
    assert warning.key == ("nan_output", "m", "1", "OUT", "m/1/model.py:9")
    assert warnings_for(np.int64([0]), "INT64") == []


def test_a_bug_in_a_detector_is_ours_and_the_answer_still_leaves(monkeypatch):
    class BrokenDetector(OutputDetector):
        def inspect(self, output):
            raise KeyError("oops")

    monkeypatch.setattr(output_checks, "OUTPUT_DETECTORS", [BrokenDetector])
    worker = FakeWorker()

    worker.responder.answer(*worker.execute(1), [NamedArray("OUT", np.int32([0]))])

    (response,) = worker.responses()
    assert response.error is None and len(response.outputs) == 1
    assert [finding.code for finding in worker.reported()] == ["internal_error"]


def test_of_outputs_with_one_name_the_first_is_sent_and_the_rest_are_reported():
    worker = FakeWorker()
    (call,) = worker.execute(1)
    repeats = [NamedArray("OUT", np.int32([n] * n)) for n in (1, 2, 3)]
    undeclared = [NamedArray("DEBUG", np.int32([0]))] * 2

    worker.responder.send(call, [*repeats, *undeclared], None, None, False, None)
    worker.responder.send(call, [repeats[1], *undeclared], None, None, True, None)

    first, second = worker.responses()
    assert [tensor.shape for each in (first, second) for tensor in each.outputs] == [(1,), (2,)]
    assert [(w.code, w.context["actual_shapes"]) for w in first.warnings] == [
        ("output_duplicated", [[1], [2], [3]])
    ]
    assert second.warnings is None
