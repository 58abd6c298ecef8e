"""Python's own values take the declared type, and arrays keep theirs."""

import numpy as np
import pytest

from clearspan.testing.arrays import to_arrays, to_tensors
from clearspan_engines.protocol.signature import TensorSpec


def convert(value, datatype, shape=(-1,)):
    (tensor,) = to_tensors({"X": value}, {"X": TensorSpec("X", datatype, shape)})
    return tensor.datatype, to_arrays([tensor])["X"].tolist()


@pytest.mark.parametrize(
    ("value", "declared", "expected"),
    [
        ([1, 2], "INT8", ("INT8", [1, 2])),
        ([1, 2.5], "FP16", ("FP16", [1, 2.5])),
        ([1.0], "BF16", ("BF16", [0x3F80])),
        ([], "BYTES", ("BYTES", [])),
        (True, "BOOL", ("BOOL", [True])),
        ("é", "BYTES", ("BYTES", ["é".encode()])),
        (np.array(["a"])[0], "BYTES", ("BYTES", [b"a"])),
        (np.int32(3), "INT32", ("INT32", [3])),
        ([b"a\0", "b"], "BYTES", ("BYTES", [b"a\0", b"b"])),
        (np.array(["a", "bc"]), "BYTES", ("BYTES", [b"a", b"bc"])),
        (np.arange(4, dtype=">i4")[::2], "INT32", ("INT32", [0, 2])),
        # These keep a type of their own, which the model's checks then refuse.
        ([1.5], "INT32", ("FP64", [1.5])),
        ([300], "UINT8", ("INT64", [300])),
        ([1], "BYTES", ("INT64", [1])),
        (np.ones(1), "FP32", ("FP64", [1])),
    ],
)
def test_a_value_is_cast_only_if_it_has_no_type_and_fits(value, declared, expected):
    assert convert(value, declared) == expected


def test_a_bare_value_takes_the_declared_rank():
    assert convert("a", "BYTES", (-1, 1)) == ("BYTES", [[b"a"]])


@pytest.mark.parametrize(
    ("value", "problem"),
    [([[1], [1, 2]], "differ in length"), (None, "holds None"), ([1j], "complex128")],
)
def test_what_is_no_tensor_is_refused_by_name(value, problem):
    with pytest.raises((TypeError, ValueError), match=f"`X`.*{problem}"):
        convert(value, "FP32")
