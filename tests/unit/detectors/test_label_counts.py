"""When the labels of a classified output cannot be the right ones."""

import pytest

from clearspan.detectors.label_counts import LabelCounts
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor


def inspect(values, labels, detector=None, now_ns=0):
    tensor = Tensor("scores", "FP32", (3, values), b"")
    return (detector or LabelCounts()).inspect(
        Signature("m", "1", {}, {}, 8), tensor, labels, now_ns
    )


@pytest.mark.parametrize(
    ("values", "count", "advice"),
    [
        (1001, 1000, "background"),
        (1000, 1001, "background"),
        (10, 80, "class IDs"),
        (1, 2, "class IDs"),
    ],
)
def test_a_file_of_another_length_is_reported_once_a_minute(values, count, advice):
    detector, labels = LabelCounts(), ["cat"] * count

    assert advice in inspect(values, labels, detector).hint
    assert inspect(values, labels, detector, 59 * 10**9) is None
    assert inspect(values, labels, detector, 61 * 10**9).context["labels"] == count


@pytest.mark.parametrize(
    "labels",
    [["cat"] * 5, ["cat"] * 5 + ["", " "], ["cat"] * 4 + [""], ["cat"] * 2, []],
    ids=["exact", "blank lines after", "a last class with no name", "only the first few", "none"],
)
def test_a_file_that_fits_is_not(labels):
    assert inspect(5, labels) is None
