"""Reading JSON in pieces gives what reading it whole would."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from clearspan.frontends.json_codec import structure as json_structure

TEXTS = st.text('[]{},:"\\a ', max_size=5)
NESTED = st.recursive(st.integers(0, 99) | TEXTS, st.lists, max_leaves=20)
PIECE_BYTES = st.integers(1, 12)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


@given(st.lists(NESTED), PIECE_BYTES, st.sampled_from([None, 1]))
def test_the_pieces_of_an_array_hold_its_elements_in_order(value, piece_bytes, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_structure, "_PIECE_BYTES", piece_bytes)
        patch.setattr(json_structure, "_MASK_STEP_BYTES", piece_bytes)
        pieces = list(json_structure.array_pieces(json.dumps(value, indent=indent).encode()))

    assert flat([json.loads(piece) for piece in pieces]) == flat(value)


@given(arrays.array_shapes(max_dims=4, max_side=3), TEXTS, PIECE_BYTES, st.sampled_from([None, 1]))
def test_the_shape_of_a_regular_array_is_found(shape, text, piece_bytes, indent):
    document = json.dumps(np.full(shape, text, object).tolist(), indent=indent).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_structure, "_PIECE_BYTES", piece_bytes)
        assert json_structure.leading_shape(document) == shape


@given(st.dictionaries(TEXTS, TEXTS, min_size=1))
def test_punctuation_inside_strings_is_not_counted(members):
    text = json.dumps(members).encode()

    assert json_structure.count_keys(text) == len(members)
    assert json_structure.count_values(text) == len(members) + 1
