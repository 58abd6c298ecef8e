"""The helpers that the tests from `clearspan make-test` import."""

import numpy as np
import pytest

from clearspan.testing.captures import assert_outputs_match, playback


def test_rounding_passes_and_a_change_fails_with_its_size():
    expected = {"OUT": np.array([1, 2], np.float32)}

    assert_outputs_match({"OUT": np.nextafter(expected["OUT"], np.float32(9))}, expected)
    with pytest.raises(AssertionError, match="`OUT` differs by up to 2"):
        assert_outputs_match({"OUT": expected["OUT"] * 2}, expected)
    with pytest.raises(AssertionError, match="1 response, not 2"):
        assert_outputs_match([expected], [expected, expected])


def test_bf16_is_compared_by_value():
    one, next_up = ({"OUT": np.array([bits], np.uint16)} for bits in (0x3F80, 0x3F81))

    assert_outputs_match(next_up, one, bf16=["OUT"])
    with pytest.raises(AssertionError):
        assert_outputs_match(next_up, one)


def test_playback_answers_by_inputs_and_otherwise_in_order():
    stand_in = playback([({"IN": [word]}, {"OUT": word}) for word in "abc"])

    answers = [
        stand_in({"IN": np.array([word], object)})["OUT"] for word in (b"c", b"?", b"?", b"c")
    ]

    assert answers == ["c", "a", "b", "c"]
