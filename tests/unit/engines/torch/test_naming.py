"""Triton's conventions for a PyTorch model's tensor names."""

import pytest

from clearspan_engines.torch.naming import NamingError, match_inputs, positions

ARGUMENTS = ["ids", "mask", "scale"]


@pytest.mark.parametrize(
    ("names", "arguments"),
    [
        (["mask", "ids"], ["mask", "ids"]),
        (["MASK", "IDS"], ["mask", "ids"]),
        (["INPUT__1", "INPUT__0", "k__2"], ["mask", "ids", "scale"]),
        (["tokens", "attention"], ["ids", "mask"]),
        (["tokens__1", "attention"], ["ids", "mask"]),
    ],
)
def test_inputs_go_by_name_then_by_index_then_in_order(names, arguments):
    assert list(match_inputs(names, ARGUMENTS, 2).values()) == arguments


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["a__0", "b__3"], "`b__3` would be argument 3"),
        (["a__0", "b__0"], "name one argument"),
        (["a__0", "b__2"], "supplies `mask`"),
        (["a", "b", "c", "d"], "`d` would be argument 3"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(names, problem):
    with pytest.raises(NamingError, match=problem):
        match_inputs(names, ARGUMENTS, 2)


def test_outputs_may_skip_results():
    assert positions(["logits__2"]) == [2]
