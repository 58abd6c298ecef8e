"""An object whose printed form is meant for debugging should not reach a client as its answer."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid

import numpy as np
import pytest

from clearspan_engines.worker.detectors.base import ProducedTensor
from clearspan_engines.worker.detectors.printed_objects import PrintedObjectsDetector


@dataclasses.dataclass
class Box:
    left: int


def inspect(*elements):
    array = np.empty(len(elements), object)
    for index, element in enumerate(elements):
        array[index] = element
    return PrintedObjectsDetector().inspect(ProducedTensor("Y", "BYTES", array))


@pytest.mark.parametrize(
    ("element", "advice"),
    [
        ({"label": "cat"}, "json.dumps"),
        (["a", "b"], "json.dumps"),
        (Box(1), "json.dumps"),
        (None, "empty string"),
        (np.zeros(2000), "tobytes"),
        (memoryview(b"abc"), "tobytes"),
    ],
)
def test_an_object_is_found_wherever_it_is_in_the_tensor(element, advice):
    finding = inspect(b"fine", "fine", element)

    assert finding.context["element_type"] == type(element).__name__
    assert advice in finding.hint


def test_bytes_that_the_model_has_printed_are_found():
    as_unicode = ProducedTensor("Y", "BYTES", np.array([str("é".encode())]))

    assert ".decode()" in inspect(str(b"it's")).hint
    assert ".decode()" in PrintedObjectsDetector().inspect(as_unicode).hint


def test_what_is_printed_on_purpose_is_left_alone():
    texts = ("b's the letter", b"b'", bytearray(b"x"), np.str_("x"), np.bytes_(b"x"), "{'a': 1}")
    numbers = (1, 2.5, True, np.float32(1), np.bool_(True), decimal.Decimal(1))
    named = (pathlib.Path("a"), uuid.UUID(int=1), datetime.date.min, enum.Enum("E", "A").A)

    assert inspect(*texts, *numbers, *named) is None
    assert inspect() is None
