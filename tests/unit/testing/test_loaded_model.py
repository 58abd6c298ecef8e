"""Requests to a loaded model get the server's answers, and its findings."""

import asyncio
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clearspan.testing import FindingError, load_model
from harness.model_folders import answering
from harness.repository import DECOUPLED, NUMBERS, inp, out, param

FLOATS = inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1])
NAN = answering("reply(x * np.nan, np.float32)")
STREAMS = NUMBERS + DECOUPLED
SUMS = (
    NUMBERS
    + """sequence_batching {
      oldest { max_candidate_sequences: 2 }
      max_sequence_idle_microseconds: 1
      control_input { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [0, 1] } }
      state { input_name: "SUM" output_name: "NEXT" data_type: TYPE_INT32 dims: [1] }
    }"""
)
SUM = """
    def execute(self, requests):
        return [self.add(request) for request in requests]

    def add(self, request):
        total = read(request) + read(request, "SUM")
        shown = np.concatenate([total, read(request, "END")])
        tensors = [pb_utils.Tensor("OUT", shown), pb_utils.Tensor("NEXT", total)]
        return pb_utils.InferenceResponse(tensors)
"""


def failure(function, *arguments, **options):
    with pytest.raises(FindingError) as caught:
        function(*arguments, **options)
    return caught.value


def values(responses):
    return [response["OUT"].tolist() for response in responses]


def test_a_large_input_is_private_and_its_output_is_writable(write):
    given = np.arange(100_000, dtype=np.int32)

    with load_model(write(answering("reply(np.add(x, 1, out=x))"))) as model:
        outputs = model.infer({"IN": given})

    outputs["OUT"] -= 1
    assert given[0] == 0 and np.array_equal(outputs["OUT"], given)


def test_a_requests_options_reach_the_model_and_a_responses_come_back(write):
    methods = """
        def execute(self, requests):
            (request,) = requests
            seen = json.loads(request.parameters()) | {"id": request.request_id()}
            seen["traced"] = "traceparent" in request.trace().get_context()
            tensors = [pb_utils.Tensor(name, read(request)) for name in ("OUT", "MORE")]
            return [pb_utils.InferenceResponse(tensors, parameters=seen)]
    """
    with load_model(write(methods, NUMBERS + out("MORE", "INT32", [-1]))) as model:
        got = model.infer({"IN": [1]}, outputs=["MORE"], parameters={"k": 2}, request_id="r")
        assert failure(model.infer, {"IN": [1]}, parameters={"k": [2]}).code == "malformed_request"

    assert list(got) == ["MORE"] and got.parameters == {"k": 2, "id": "r", "traced": True}


def test_a_wrong_input_gets_the_servers_message_and_the_model_goes_on(write):
    with load_model(write(answering("reply(x)"))) as model:
        assert "`IN` is FP64 [2], but model `m` expects INT32 [-1]" in str(
            failure(model.infer, {"IN": np.ones(2)})
        )
        assert "did you mean `IN`" in str(failure(model.infer, {"in": [1]}))
        assert failure(model.infer, {}).code == "input_missing"
        assert model.infer({"IN": [1]})["OUT"].tolist() == [1]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("reply(x, np.int64)", "dtype_mismatch"),
        ("reply([x])", "shape_mismatch"),
        ("pb_utils.InferenceResponse([])", "output_missing"),
        ("pb_utils.InferenceResponse(error=pb_utils.TritonError('no'))", "model_error"),
        ("x", "bad_execute_return"),
        ("sys.exit(3)", "execute_raised"),
    ],
)
def test_a_wrong_answer_is_raised_once(write, answer, code):
    with load_model(write(answering(answer))) as model:
        error = failure(model.infer, {"IN": [1]})

    assert [finding.code for finding in error.findings] == [code]
    assert [finding.code for finding in model.findings] == [code]


def test_an_exception_is_explained_and_its_traceback_ends_in_the_model(write):
    folder = write(answering("reply([1 // int(x[0])])"))
    with load_model(folder) as model, pytest.raises(FindingError) as caught:
        model.infer({"IN": [0]})

    for part in ("error[execute_raised]", "--> my models/m/1/model.py:", "= help:", "Traceback"):
        assert part in str(caught.value)
    assert caught.traceback[-1].path == folder / "1/model.py"
    assert pickle.loads(pickle.dumps(caught.value)).code == "execute_raised"


def test_a_warning_fails_each_call_unless_it_is_allowed_or_muted(write):
    folder = write(NAN, FLOATS)
    muted = write(NAN, FLOATS + param("CLEARSPAN_MUTE", "nan_output"), name="muted")

    with load_model(folder) as model:
        assert [failure(model.infer, {"IN": [1]}).code for _ in "ab"] == ["nan_output"] * 2
        model.infer({"IN": [np.nan]})  # The model is not to blame for a NaN that it was given.
    with load_model(folder, allow=["nan_output"]) as model, load_model(muted) as quiet:
        assert np.isnan([model.infer({"IN": [1]})["OUT"], quiet.infer({"IN": [1]})["OUT"]]).all()
        assert [finding.severity for finding in model.findings] == ["warning"]


def test_a_batch_is_one_execute_and_each_failure_can_be_examined(write):
    answer = "reply([len(requests)]) if x[0] else pb_utils.InferenceResponse(error='zero')"
    batch = [{"IN": [1]}, {"IN": [0]}, {"IN": [0.5]}, {"IN": [2]}]

    with load_model(write(answering(answer))) as model:
        assert values(model.infer_batch([{"IN": [1]}] * 3)) == [[3]] * 3
        raised = failure(model.infer_batch, batch)
        returned = model.infer_batch(batch, return_errors=True)

    assert [finding.code for finding in raised.findings] == ["model_error", "input_mismatch"]
    for first, zero, refused, last in (raised.results, returned):
        assert values([first, last]) == [[3], [3]]
        assert (zero.code, refused.code) == ("model_error", "input_mismatch")


def test_threads_of_a_test_each_get_their_own_answers_and_findings(write):
    with load_model(write(answering("reply([6 // int(x[0])])"))) as model:

        def ask(number):
            try:
                return model.infer({"IN": [number]})["OUT"].item()
            except FindingError as error:
                return error.code

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, [0, 1, 2, 3] * 10)) == ["execute_raised", 6, 3, 2] * 10


@pytest.mark.parametrize(
    "methods",
    [
        """
        async def execute(self, requests):
            return [reply(await asyncio.to_thread(read, request)) for request in requests]
        """,
        """
        def initialize(self, args):
            self.loop = asyncio.get_event_loop()

        def execute(self, requests):
            return [reply(self.loop.run_until_complete(asyncio.sleep(0, read(requests[0]))))]
        """,
    ],
)
def test_async_code_runs_even_from_an_async_test(write, methods):
    async def test():
        with load_model(write(methods)) as model:
            return model.infer({"IN": [4]})

    assert values([asyncio.run(test())]) == [[4]]


def test_a_stream_comes_from_a_thread_and_infer_takes_only_one_response(write):
    methods = """
        def execute(self, requests):
            for request in requests:
                args = request.get_response_sender(), read(request)
                threading.Thread(target=self.send, args=args).start()

        def send(self, sender, numbers):
            for number in numbers:
                sender.send(reply([number]))
            sender.send(flags=FINAL)
    """
    with load_model(write(methods, STREAMS)) as model:
        first, second = model.stream({"IN": [1, 2]}), model.stream({"IN": []})
        assert (values(second), values(first)) == ([], [[1], [2]])
        assert values([model.infer({"IN": [7]})]) == [[7]]
        assert "model.stream" in str(failure(model.infer, {"IN": [1, 2]}))


def test_leaving_a_stream_cancels_it(write):
    methods = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            while not sender.is_cancelled():
                sender.send(reply([1]))
                time.sleep(0.001)
            pb_utils.Logger.log_info("cancelled")
            sender.send(flags=FINAL)
    """
    with load_model(write(methods, STREAMS)) as model:
        for _ in model.stream({"IN": [1]}):
            break
        kept = model.stream({"IN": [1]})
        next(kept)
        assert model.logs == ["cancelled"]

    assert model.logs == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("return", "sender_dropped"),
        ("sender.send(flags=FINAL); sender.send(reply([2]))", "send_after_final"),
        ("sender.send(pb_utils.InferenceResponse(error='no'), FINAL)", "model_error"),
        ("threading.Thread(target=lambda kept=sender: 1 / 0).start()", "future_failed"),
    ],
)
def test_a_stream_gives_its_responses_and_then_its_fault(write, ending, code):
    methods = f"""
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            sender.send(reply([1]))
            {ending}
    """
    with load_model(write(methods, STREAMS)) as model:
        responses = model.stream({"IN": [1]})

        assert values([next(responses)]) == [[1]]
        assert failure(next, responses).code == code


def test_a_late_finding_is_raised_on_exit_or_noted_on_the_tests_own_failure(write):
    folder = write("""
        def execute(self, requests):
            self.go = threading.Event()
            threading.Thread(target=lambda: self.go.wait() / 0).start()
            return [reply([1])]

        def finalize(self):
            self.go.set()
    """)

    with pytest.raises(FindingError, match="future_failed"), load_model(folder) as model:
        assert values([model.infer({"IN": [1]})]) == [[1]]
    with pytest.raises(KeyError) as caught, load_model(folder) as model:
        model.infer({"IN": [1]})["ABSENT"]
    assert "future_failed" in caught.value.__notes__[0]


def test_check_raises_a_late_finding_once(write):
    folder = write("""
        def execute(self, requests):
            sys.go = threading.Event()
            sys.thread = threading.Thread(target=lambda go=sys.go: go.wait() / 0)
            sys.thread.start()
            return [reply([1])]
    """)

    with load_model(folder) as model:
        model.infer({"IN": [1]})
        model.check()
        vars(sys).pop("go").set()
        vars(sys).pop("thread").join()
        with pytest.raises(FindingError, match="future_failed"):
            model.check()


def test_a_request_that_is_never_answered_times_out_at_its_line(write):
    methods = """
        def execute(self, requests):
            self.kept = requests[0].get_response_sender()
    """
    with load_model(write(methods, STREAMS)) as model:
        error = failure(list, model.stream({"IN": [1]}, timeout=0.1))

    assert error.code == "stall" and "self.kept =" in error.finding.source


def test_sequences_keep_their_own_state_and_free_their_slots(write):
    with load_model(write(SUM, SUMS)) as model:
        with model.sequence() as first, model.sequence() as second, model.sequence() as third:
            assert failure(first.infer, {"IN": [0.5]}).code == "input_mismatch"
            got = [each.infer({"IN": [n]}) for n, each in enumerate([first, second, first], 1)]
            assert failure(third.infer, {"IN": [1]}).code == "sequence_slots_full"
            got.append(second.infer({"IN": [5]}, end=True))
            assert failure(second.infer, {"IN": [1]}).code == "sequence_not_started"
            got.append(third.infer({"IN": [1]}))
        starts = [{"sequence_id": id, "sequence_start": True} for id in ("a", "b")]
        got += model.infer_batch([{"IN": [8]}, {"IN": [9]}], parameters=starts)
        assert "model.sequence()" in str(failure(model.infer, {"IN": [1]}))

    assert values(got) == [[1, 0], [2, 0], [4, 0], [7, 1], [1, 0], [8, 0], [9, 0]]
    assert list(got[0]) == ["OUT"]


def test_an_iterative_model_is_called_until_it_releases_the_request(write):
    methods = """
        count = 0

        def execute(self, requests):
            self.count += 1
            is_last = self.count % 3 == 0
            requests[0].get_response_sender().send(reply([self.count]), FINAL * is_last)
            if not is_last:
                requests[0].set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    iterative = STREAMS + "sequence_batching { iterative_sequence: true }"

    with load_model(write(methods, iterative)) as model:
        first, second = model.stream({"IN": [1]}), model.stream({"IN": [1]})
        assert values([*first, *second]) == [[1], [2], [3], [4], [5], [6]]
    with load_model(write(methods, STREAMS, name="n")) as model:
        assert failure(list, model.stream({"IN": [1]})).code == "reschedule_refused"


def test_custom_metrics_and_readiness_can_be_read(write):
    methods = """
        def initialize(self, args):
            family = pb_utils.MetricFamily("rows_total", "Rows.", pb_utils.MetricFamily.COUNTER)
            self.rows = family.Metric(labels={"kind": "int"})

        def is_ready(self):
            return self.rows.value() > 0
    """
    with load_model(write(methods + answering("self.rows.increment(len(x)) or reply(x)"))) as model:
        assert not model.is_ready()
        model.infer({"IN": [1, 2]})

        assert model.is_ready()
        assert model.metric("rows_total") == model.metric("rows_total", kind="int") == 2
        with pytest.raises(KeyError, match="`rows_total`"):
            model.metric("rows")
