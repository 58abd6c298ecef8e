"""The first release stored only that a call was blamed, so its outcome is inferred."""

import pytest

from clearspan.storage.captures import Answers, Capture, CapturedCall, CaptureStore
from clearspan_engines.protocol.frames import Options


@pytest.mark.parametrize(
    ("blamed", "responses", "decoupled", "outcome"),
    [
        (False, 1, False, "ok"),
        (True, 0, False, "error"),
        (True, 1, False, "flagged"),
        (True, 3, True, "error"),
    ],
)
def test_the_capture_and_the_list_give_one_outcome(tmp_path, blamed, responses, decoupled, outcome):
    call = CapturedCall("m", "1", "", decoupled, [], (), Options(), Answers(responses), 0)
    call.blamed = blamed
    capture, store = Capture("00f067aa0ba902b7", call, decoupled), CaptureStore(tmp_path, 1 << 20)
    store.write([(capture, blamed)])

    (summary,) = store.summaries("", 1)

    assert (capture.outcome, summary.status) == (outcome, outcome)
