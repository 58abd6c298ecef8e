"""Whether the baseline still answers as it did, by captures that have only checksums."""

import pytest

from clearspan.replay.differences import Tolerance
from clearspan.replay.traffic import CapturedRequest
from clearspan.storage.captures import Answers, Capture, CapturedCall
from clearspan.verify.drift import DriftWatch
from clearspan.verify.judging import Judgement
from clearspan.verify.outcomes import Outcome
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor

OLD, NEW = ([Tensor("OUT", "INT8", (1,), data)] for data in (b"a", b"b"))


@pytest.mark.parametrize(
    ("fields", "outcome", "drifted"),
    [
        ({}, Outcome([OLD]), 0),
        ({}, Outcome([NEW]), 1),
        ({}, Outcome([], "it broke"), 1),
        ({"mates": ["another"]}, Outcome([NEW]), 0),
        ({"blamed": True}, Outcome([], "it broke"), 0),
    ],
    ids=["same", "changed", "new error", "batched", "old error"],
)
def test_a_capture_of_the_first_release(fields, outcome, drifted):
    answers = Answers()
    answers.add(OLD)
    call = CapturedCall("m", "1", "models/m", False, [], (), Options(), answers, 0, **fields)
    watch = DriftWatch(lambda cases: [[outcome]], Tolerance())

    watch([(CapturedRequest(call, Capture("id", call, False)),)])

    assert watch.count(Judgement([])) == drifted
