"""Tensors survive an .npz file bit for bit, and `np.load` opens it without pickle."""

import random

import numpy as np
import pytest

from clearspan.replay.npz import read_npz, write_npz
from clearspan_engines.protocol.tensors import ITEM_BYTES, Tensor, pack_elements

NAMES = [
    "IN",
    "a/b:0",
    "file",
    "allow_pickle",
    "IN.npy",
    "../x",
    "/x",
    "a\0b",
    "é",
    "",
    "__tensors__",
]


def text(name, *elements):
    return Tensor(name, "BYTES", (len(elements),), pack_elements(elements))


@pytest.fixture
def saved(tmp_path):
    def saved(*tensors):
        """Return what plain numpy sees, after checking that nothing was lost."""
        write_npz(tmp_path / "t.npz", [(tensor.name, tensor) for tensor in tensors])
        assert list(read_npz(tmp_path / "t.npz").values()) == list(tensors)
        with np.load(tmp_path / "t.npz") as archive:
            return dict(archive)

    return saved


@pytest.mark.parametrize("seed", range(20))
def test_any_bits_under_any_name_come_back(saved, seed):
    rng = random.Random(seed)
    tensors = []
    for name in NAMES:
        datatype = rng.choice([*ITEM_BYTES, "BYTES"])
        shape = tuple(rng.choices(range(4), k=rng.randrange(3)))
        count = int(np.prod(shape))
        if datatype == "BYTES":
            data = pack_elements(
                bytes(rng.choices(b"\0a\xff", k=rng.randrange(4))) for _ in range(count)
            )
        else:
            data = rng.randbytes(count * ITEM_BYTES[datatype])
        tensors.append(Tensor(name, datatype, shape, data))

    assert not [key for key in saved(*tensors) if key.startswith(("/", ".."))]


def test_ordinary_tensors_are_plain_arrays_and_nothing_else(saved):
    arrays = saved(text("dense/in:0", b"ab", b""), Tensor("N", "INT8", (1, 2), b"\1\2"))

    assert {key: array.tolist() for key, array in arrays.items()} == {
        "dense/in:0": [b"ab", b""],
        "N": [[1, 2]],
    }


def test_bf16_reads_as_its_values(saved):
    assert saved(Tensor("X", "BF16", (1,), b"\xc0\x3f"))["X"].tolist() == [1.5]


def test_data_that_does_not_fit_its_shape_is_kept_raw(saved):
    arrays = saved(Tensor("X", "FP32", (2,), b"abc"), Tensor("S", "BYTES", (1,), b"\x09\0\0\0a"))

    assert arrays["X"].tobytes() == b"abc"


def test_one_long_string_does_not_pad_all_the_others(saved):
    assert saved(text("S", b"x" * 100_000, *[b""] * 1000))["S"].nbytes < 200_000
