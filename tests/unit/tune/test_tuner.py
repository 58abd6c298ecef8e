import time
from types import SimpleNamespace

import pytest

from clearspan.tune.knobs import KnobPlan, Knobs
from clearspan.tune.rig import Measurement, OutOfTimeError
from clearspan.tune.tuner import TuneOptions, Tuner


def test_a_faster_plan_whose_noisy_outputs_were_not_verified_is_not_proposed():
    original = KnobPlan.of({"m": Knobs(max_batch_size=8)})
    tuner = Tuner(SimpleNamespace(model="m", notes=[]), TuneOptions(20), time.monotonic())
    tuner._result.original, tuner._answers.unsteady = original, {"Y"}

    def check_live(*_):
        raise OutOfTimeError

    rig = SimpleNamespace(
        measure=lambda plan, _: Measurement(10 if plan == original else 80), check_live=check_live
    )
    with pytest.raises(OutOfTimeError):
        tuner._confirm(rig, original.changed("m", dynamic_batching=True), Measurement(80))

    assert (tuner._result.outcome, tuner._result.after) == ("out_of_time", None)
    assert "no time to verify them" in tuner._result.notes[0]
