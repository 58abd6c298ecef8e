"""A large JSON body, which is converted in pieces, gives exactly what a small one would.

Each seeded case is read twice: as it is, and with every threshold lowered so that it counts as
large. The two must give the same bytes, or the same finding.
"""

import json
import math
import random
import struct
import tracemalloc
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from clearspan.frontends.json_codec import depth, documents, numbers, structure, tensors
from clearspan.frontends.kserve_http import generate_format, infer_format
from clearspan.frontends.offload import catch_fault
from clearspan.settings import Settings
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import DTYPES, FLOAT_TYPES, ITEM_BYTES, Tensor, widen_bf16

CASES = 300
SETTINGS = Settings(max_json_depth=8)
LIMITS = [sign * 2**bits for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64) for sign in (1, -1)]
ODD_ELEMENTS = [
    *(str(limit + step) for limit in LIMITS for step in (-1, 0, 1)),
    *("true", "false", "null", "{}", '{"b64": "AA=="}', '"1"', '"true"', '"],["', "[]", "[[], 1]"),
    *("NaN", "Infinity", "-Infinity", '"NaN"', '"-Infinity"', '"nan"'),
    *("-0", "-0.0", "1.0", "1.5", "1e2", "1E+2", "2", "-1", "1e19", "9007199254740993.0"),
    # These lie on either side of the largest and the smallest FP16, FP32 and FP64.
    *("65504", "65519.99", "65520", "2.98e-8", "2.99e-8", "3.4028235e38", "3.4028235677973366e38"),
    *("-3.5e38", "7e-46", "7.1e-46", "1.7976931348623157e308", "5e-324", "1e-999"),
    *("1e999", "-1e999"),
    # These are rounded differently if they pass through a type of another width.
    *(
        "1.00048828125000001",
        "1.0004882812500002",
        "7.038531e-26",
        "16777217",
        str(2**60 + 2**36 + 1),
    ),
    *("1" + "0" * 30, "0." + "3" * 400, "[" * 7 + "1" + "]" * 7),
    *("01", "1.", "+1", "x", ""),
]


@contextmanager
def everything_large(piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(infer_format, "INLINE_BYTES", 0)
        patch.setattr(documents, "INLINE_BYTES", 0)
        patch.setattr(tensors, "_PIECE_BYTES", 0)
        patch.setattr(structure, "_PIECE_BYTES", piece_bytes)
        patch.setattr(structure, "_MASK_STEP_BYTES", piece_bytes)
        patch.setattr(depth, "_PIECE_BYTES", piece_bytes)
        yield


def random_tensor(rng, datatype, count):
    """Any bits at all, so floats have every exponent, and NaNs of every kind."""
    return Tensor("Y", datatype, (count,), rng.randbytes(count * ITEM_BYTES[datatype]))


def elements_of(tensor):
    if tensor.datatype == "BF16":
        return widen_bf16(np.frombuffer(tensor.data, np.uint16)).tolist()
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype]).tolist()


def random_data(rng, datatype):
    """Return the text of a tensor that may be nested, ragged or wrong, and its intended shape."""
    shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    items = [json.dumps(v) for v in elements_of(random_tensor(rng, datatype, math.prod(shape)))]
    for _ in range(rng.choice([0, 1, 1, 2])):
        items[rng.randrange(len(items))] = rng.choice(ODD_ELEMENTS)
    if rng.random() < 0.1:
        del items[-1]
    comma = rng.choice([",", ", ", " ,\n\t"])
    for size in reversed(shape[1:] if rng.random() < 0.6 else []):
        size += rng.random() < 0.1
        items = [f"[{comma.join(items[at : at + size])}]" for at in range(0, len(items), size)]
    return f"[{comma.join(items)}]", shape


def infer_body(datatype, data, shape):
    entry = f'{{"name": "X", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}'
    return f'{{"id": "a", "inputs": [{entry}], "parameters": {{"p": 1}}}}'.encode()


def read_infer(datatype, data, shape):
    head, tail = infer_format.split_body(infer_body(datatype, data, shape), None, SETTINGS)
    request = infer_format.read_request(head, tail, None, SETTINGS)
    return head.id, request.inputs, request.parameters


def read_generate(datatype, data, shape):
    signature = Signature("m", "1", {"X": TensorSpec("X", datatype, (-1,) * len(shape))}, {})
    body = f'{{"X": {data}, "p": 1}}'.encode()
    _, request = generate_format.read_body(body, signature, SETTINGS.max_json_depth)
    return request if isinstance(request, Finding) else (request.inputs, request.parameters)


def assert_same_when_large(read, datatype, data, shape, piece_bytes):
    small = catch_fault(read, datatype, data, shape)
    with everything_large(piece_bytes):
        assert catch_fault(read, datatype, data, shape) == small, data
    return small


@pytest.mark.parametrize("read", [read_infer, read_generate])
@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_a_large_request_gives_the_same_tensor_or_the_same_error(read, datatype):
    rng = random.Random(datatype)

    outcomes = [
        assert_same_when_large(
            read, datatype, *random_data(rng, datatype), rng.choice([8, 40, 999])
        )
        for _ in range(CASES)
    ]

    assert 0.05 < np.mean([isinstance(outcome, Finding) for outcome in outcomes]) < 0.95


@pytest.mark.parametrize("read", [read_infer, read_generate])
@pytest.mark.parametrize("datatype", DTYPES)
def test_each_odd_element_is_treated_the_same_in_a_large_request(read, datatype):
    usual = '"a"' if datatype == "BYTES" else "1"
    for element in ODD_ELEMENTS:
        assert_same_when_large(read, datatype, f"[{usual}, {element}, {usual}]", [3], 999)


@pytest.mark.parametrize("read", [read_infer, read_generate])
@pytest.mark.parametrize(
    ("datatype", "element", "advice"),
    [
        ("FP64", "-1e999", "too large"),
        ("FP32", "3.5e38", "too large"),
        ("UINT64", "1e999", "whole numbers"),
        ("INT64", str(2**63), "whole numbers"),
        ("FP16", "null", '"NaN"'),
    ],
)
def test_a_bad_element_is_named_by_its_place_in_the_whole_tensor(read, datatype, element, advice):
    finding = catch_fault(read, datatype, f"[{'1, ' * 70_000}{element}, 1]", [70_002])

    assert finding.message.startswith("element 70000 of input `X`")
    assert advice in finding.hint


@pytest.mark.parametrize("data", ["1", '"text"', "null", "{}", "[]", "[[], []]"])
def test_data_that_is_empty_or_no_array_is_treated_the_same(data):
    for shape in ([0], [1]):
        assert_same_when_large(read_infer, "FP32", data, shape, 999)


@pytest.mark.parametrize("empty", ["[]", "[ ]", "{}", "{\r\n\t}"])
def test_an_empty_field_is_empty_however_it_is_spaced(empty):
    with everything_large(999):
        assert documents.read_fields(f'{{"a": {empty}}}'.encode(), 8) == {"a": json.loads(empty)}


@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_a_tensor_of_any_size_is_written_with_its_exact_values(datatype):
    rng = random.Random(datatype)
    for count in (0, 1, 100, 257, 8192, 8193, 20_000):
        tensor = random_tensor(rng, datatype, count)
        expected = json.dumps(elements_of(tensor))
        tensor.data = memoryview(b"\0" + tensor.data)[1:]  # A binary input is seldom aligned.

        assert json.dumps(json.loads(tensors.encode_data(tensor, "m"))) == expected


def test_each_value_that_is_not_finite_keeps_its_name_and_place():
    data = struct.pack("<5f", -math.inf, 1, math.nan, math.inf, -0.0) * 1000

    text = tensors.encode_data(Tensor("Y", "FP32", (5000,), data), "m")

    assert text == b"[%b]" % b",".join([b"-Infinity,1.0,NaN,Infinity,-0.0"] * 1000)


@pytest.mark.skipif(not numbers.HAS_SIMDJSON, reason="pysimdjson has no build for this Python")
@pytest.mark.parametrize("datatype", ITEM_BYTES)
def test_usual_numbers_make_the_round_trip_exactly_and_never_become_objects(datatype, monkeypatch):
    monkeypatch.delattr(tensors, "pack_values")
    tensor = random_tensor(random.Random(datatype), datatype, 50_000)
    values = np.frombuffer(tensor.data, DTYPES[datatype])
    if datatype in FLOAT_TYPES:
        values = values[np.isfinite(elements_of(tensor))]
    tensor.shape = values.shape
    tensor.data = (values.view(np.uint8) % 2 if datatype == "BOOL" else values).tobytes()

    text = msgspec.Raw(tensors.encode_data(tensor, "m"))

    assert tensors.pack_text("X", datatype, text) == (tensor.data, values.size)


@pytest.mark.skipif(not numbers.HAS_SIMDJSON, reason="pysimdjson has no build for this Python")
def test_an_unusual_piece_does_not_slow_down_the_next():
    reader = numbers.NumberReader("INT8")

    assert [reader.read(piece) for piece in (b"[1.0]", b"[300]", b"{}")] == [None] * 3
    assert reader.read(b"[[1], [2]]").tolist() == [1, 2]


@pytest.mark.parametrize("row", ["1", "[1]"])
def test_reading_takes_a_small_multiple_of_the_body(row):
    data = f"[{','.join([row] * 500_000)}]"
    tracemalloc.start()
    try:
        read_infer("UINT8", data, [500_000])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 5 * len(data)
