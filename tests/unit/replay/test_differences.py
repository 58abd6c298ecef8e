"""Rounding is forgiven, and every other difference is found and measured."""

import json

import numpy as np
import pytest

from clearspan.replay.differences import (
    Tolerance,
    compare_responses,
    difference_document,
    word_difference,
)
from clearspan_engines.protocol.tensors import Tensor, datatype_of, to_bytes


def response(values, name="OUT"):
    array = np.asarray(values)
    datatype = datatype_of(array.dtype)
    return [Tensor(name, datatype, array.shape, to_bytes(array, datatype))]


def beyond(before, after, **tolerance):
    found = compare_responses([response(before)], [response(after)], Tolerance(**tolerance))
    return [each for each in found if each.beyond_tolerance]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_summing_in_another_order_is_rounding_and_a_thousandth_is_not(dtype, scale):
    rng = np.random.default_rng(0)
    for _ in range(10):
        terms = (rng.normal(size=(256, 64)) * scale).astype(dtype)
        total = terms.sum(axis=0)

        assert not beyond(total, terms[::-1].sum(axis=0))
        assert beyond(total, total * dtype(1.001))


def test_a_mask_value_does_not_widen_the_tolerance():
    assert beyond(np.float32([-1e9, 0.5, 0.25]), np.float32([-1e9, 0.6, 0.25]))


def test_integers_are_exact_unless_atol_is_given():
    assert beyond([2**62], [2**62 + 1], rtol=0.1)[0].max_abs == 1
    assert not beyond([5], [6], atol=1)


def test_text_is_quoted_where_it_begins_to_differ():
    (difference,) = beyond(["same", "a" * 50 + "cat"], ["same", "a" * 50 + "dog"])

    assert word_difference(difference).endswith(f"...'{'a' * 20}dog' for ...'{'a' * 20}cat'")


def test_nan_equals_only_nan():
    assert not beyond([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0])
    (difference,) = beyond([1.0, 2.0], [1.0, np.nan], atol=1e300)

    assert json.dumps(difference_document(difference), allow_nan=False)
    assert "NaN or infinity on one side only" in word_difference(difference)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ([response([1, 4])], "`OUT` differs by up to 2 (relative 1) in 50% of its elements"),
        ([response([[1, 2]])], "`OUT` is INT64 [1, 2], not INT64 [2]"),
        ([response([1.0, 2.0])], "`OUT` is FP64 [2], not INT64 [2]"),
        ([response([1, 2], "OTHER")], "`OUT` is missing"),
        ([response([1, 2])] * 2, "`OUT` comes in 2 responses, not 1"),
    ],
)
def test_each_kind_of_difference_is_worded(after, words):
    assert word_difference(compare_responses([response([1, 2])], after, Tolerance())[0]) == words
