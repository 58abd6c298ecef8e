from types import SimpleNamespace

import numpy as np
import pytest

from clearspan.replay.differences import Tolerance
from clearspan.tune.answers import AnswerRecord, describe_differences
from clearspan.tune.rig import PlanRefusedError
from clearspan.verify.outcomes import Outcome
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor


def case(x, error="", sequence_id=0):
    status = "error" if error else "ok"
    call = SimpleNamespace(x=x, status=status, options=Options(sequence_id=sequence_id))
    return (SimpleNamespace(call=call),)


def server(**outputs):
    """Each output is a function of `x` and of the concurrency. A negative `x` fails."""

    def answer(x, concurrency):
        values = {name: np.float32(output(x, concurrency)) for name, output in outputs.items()}
        tensors = [Tensor(name, "FP32", (1,), value.tobytes()) for name, value in values.items()]
        return Outcome([], "negative") if x < 0 else Outcome([tensors])

    return lambda cases, concurrency: [[answer(each[0].call.x, concurrency)] for each in cases]


def recorded(cases, send):
    record = AnswerRecord(Tolerance())
    record.record(cases, send, secs=60, most_secs=60)
    record.learn_noise(send, 4)
    return record


def test_cases_that_failed_then_or_fail_now_are_left_out():
    record = recorded([case(1), case(-1), case(2, "worker_crashed")], server(Y=lambda x, _: x))

    assert ([each[0].call.x for each in record.cases], record.failed) == ([1], 2)


def test_with_no_case_that_succeeds_there_is_no_load():
    with pytest.raises(PlanRefusedError, match="The first failed with: negative"):
        recorded([case(-1, "execute_raised")], server())


def test_a_few_cases_are_repeated_to_fill_batches_but_a_sequence_is_not():
    send = server(Y=lambda x, _: x)

    assert recorded([case(1)], send).check(send, 4).compared == 8
    assert recorded([case(1, sequence_id=7)], send).check(send, 4).compared == 1


def test_a_noisy_output_does_not_hide_a_change_in_a_steady_one():
    noise = np.random.default_rng(0).random
    present = server(Y=lambda x, _: x, N=lambda *_: noise())
    wrong_under_load = server(Y=lambda x, concurrency: x * concurrency, N=lambda *_: noise())
    record = recorded([case(1), case(2)], present)

    assert record.unsteady == {"N"}
    assert describe_differences(record.check(present, 4)) == ""
    assert describe_differences(record.check(wrong_under_load, 4)).startswith("8 of 8 answers")


def test_state_is_told_from_noise_by_a_restart():
    seen, noise, cases = [], np.random.default_rng(0).random, [case(x) for x in range(4)]
    counter = server(Y=lambda x, _: seen.append(x) or len(seen))
    noisy, steady = server(Y=lambda *_: noise()), server(Y=lambda x, _: x)

    assert recorded(cases, counter).depends_on_history(counter, seen.clear)
    assert not recorded(cases, noisy).depends_on_history(noisy, seen.clear)
    assert not recorded(cases, steady).depends_on_history(steady, pytest.fail)


def test_answers_that_cannot_show_swapped_rows_are_noticed():
    send = server(Y=lambda x, _: x)

    assert recorded([case(1), case(1)], send).are_all_alike()
    assert not recorded([case(1), case(2)], send).are_all_alike()
