"""A tensor is flagged only if its name points at another argument than the one it is bound to."""

import pytest

from clearspan_engines.torch.misbinding import misbound
from clearspan_engines.torch.naming import match_inputs

BERT = "input_ids attention_mask token_type_ids"


def flagged(names, arguments):
    return " ".join(misbound(match_inputs(names.split(), arguments.split(), 1), arguments.split()))


@pytest.mark.parametrize(
    ("names", "arguments", "expected"),
    [
        ("input_ids__0 token_type_ids__1", BERT, "token_type_ids__1"),
        ("tokens TokenTypeIds attentionMask", BERT, "TokenTypeIds attentionMask"),
        ("input_ids__0 token_type__1 mask__2", BERT, "token_type__1 mask__2"),
        ("x__1 y__0", "x y", "x__1 y__0"),
        ("image2__0 image1__1", "image1 image2", "image2__0 image1__1"),
        ("mask picture", "x mask", "mask"),
    ],
)
def test_a_name_in_another_arguments_place_is_flagged(names, arguments, expected):
    assert flagged(names, arguments) == expected


@pytest.mark.parametrize(
    ("names", "arguments"),
    [
        ("token_type_ids__2 input_ids__0 attention_mask__1", BERT),
        ("token_type_ids input_ids attention_mask", BERT),
        ("INPUT__0 INPUT__1 INPUT__2", BERT),
        ("ids__0 mask__1 segments__2", BERT),
        ("INPUT__0 INPUT__1", "hidden input"),
        ("input__0 state__1", "x input"),
        ("x1__0 x2__1", "x0 x1"),
        ("image__0 hw__1", "x image_size"),
        ("ids__0 position_ids__1", "tokens position_ids"),
        ("left right", "a b"),
    ],
)
def test_right_or_unrelated_names_are_not(names, arguments):
    assert flagged(names, arguments) == ""
