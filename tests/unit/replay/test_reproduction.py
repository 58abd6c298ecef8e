"""What a written test sends, and whether it needs a server."""

from types import SimpleNamespace

import pytest

from clearspan.replay.errors import ReplayError
from clearspan.replay.lookup import FoundCapture
from clearspan.replay.pytest_case import write_case
from clearspan.replay.reproduction import plan_reproduction
from clearspan.storage.captures import Answers, Capture, CapturedCall, CaptureStore, SequencePlace
from clearspan_engines.protocol.frames import SEQUENCE_START, Options
from clearspan_engines.protocol.tensors import Tensor
from harness import scale

ONE = [Tensor("IN", "INT32", (1,), bytes(4))]


def call(model="m", *, version="1", inputs=ONE, options=None, start_ns=0, **fields):
    known = (model, version, "", False, inputs, (), options or Options(), Answers(1), start_ns)
    return CapturedCall(*known, **{"responses": [ONE], "batch": 1} | fields)


def capture(span_id, request, *steps, status="ok", **fields):
    return Capture(span_id, request, False, {s.model: s for s in steps}, status=status, **fields)


def trace(code, severity="warning", model="m"):
    finding = {"code": code, "severity": severity, "message": "", "context": {"model": model}}
    return {"findings": [finding]}


@pytest.fixture
def plan(tmp_path):
    scale("m", 1, "version_policy { all {} }", versions=(1, 2)).write(tmp_path)
    scale("callee", 1).write(tmp_path)

    def plan(own, *others, findings=(), traces=None):
        CaptureStore(tmp_path, 1 << 20).write([(each, False) for each in (*others, own)])
        traces = traces or {}
        reader = SimpleNamespace(get=lambda _: {"findings": findings}, trace=traces.get)
        found = FoundCapture(own, traces.get(own.span_id))
        return plan_reproduction(found, reader, tmp_path, None, tmp_path)

    return plan


def test_only_an_older_version_that_is_still_served_is_pinned(plan):
    assert [plan(capture("a", call(version=v))).version for v in "123"] == [1, None, None]


def test_a_batch_s_call_is_played_back_only_to_the_whole_batch(plan):
    owner = capture("a", call(mates=["b"]), call("callee", callers=("m",)))
    mention = call("callee", callers=("m",), kept_in="a", responses=None)
    mate = capture("b", call(mates=["a"], start_ns=1), shared=[mention])

    alone, together = plan(mate), plan(mate, owner)

    assert alone.served == ["m", "callee"] and "without 1 batch mate" in alone.notes[0]
    assert not together.served and len(together.batch) == 2
    assert together.stand_ins["callee"][0].responses == [ONE]


def test_a_call_whose_response_is_unknown_needs_the_real_model(plan):
    callee = call("callee", callers=("m",))
    too_large = call("callee", callers=("m",), responses=None, output_bytes=1 << 30)

    assert not plan(capture("a", call(), callee)).served
    assert plan(capture("a", call(), too_large)).served
    assert plan(capture("a", call(), callee, omitted={"callee": 1})).served


def test_a_warning_that_the_model_had_anyway_is_allowed(plan):
    findings = [
        {"code": code, "severity": "warning", "context": {"model": "m"}}
        for code in ("labels_mismatch", "nan_output")
    ]

    source = write_case(plan(capture("a", call()), findings=findings), ".").source

    assert 'allow=["labels_mismatch"]' in source


def test_the_faults_of_earlier_requests_do_not_fail_a_test_of_a_later_one(plan):
    def at(position, previous, **fields):
        place = SequencePlace(1, position, previous)
        return call(options=Options(sequence_id=7), sequence=place, **fields)

    flagged = capture("a", at(0, "", blamed=True), status="flagged")
    failed = capture("b", at(1, "a", blamed=True, error="model_error"), status="error")

    planned = plan(capture("c", at(2, "b")), flagged, failed, traces={"a": trace("nan_output")})

    assert (planned.earlier, planned.allowed) == ([flagged.request], ["nan_output"])
    assert "leaves out 1 failed request" in " ".join(planned.notes)


def test_a_warning_that_the_test_cannot_check_is_named(plan):
    flagged = capture("a", call(blamed=True), status="flagged")

    planned = plan(flagged, traces={"a": trace("constant_output")})

    assert not planned.fault and "`constant_output`" in " ".join(planned.notes)


def test_a_unary_call_to_a_stream_is_made_again_by_its_caller(plan):
    code = "unary_call_to_stream"
    refused = call("callee", callers=("m",), blamed=True, error=code)
    refused.decoupled = True
    traces = {"a": trace(code, "error", "callee")}

    by_client = plan(capture("a", refused, status="error"), traces=traces)
    by_model = plan(capture("a", call(), refused, status="flagged"), traces=traces)

    assert "model.infer(INPUTS)" in write_case(by_client, ".").source
    assert by_model.served == ["m", "callee"]


def test_an_older_capture_gets_the_start_of_its_sequence(plan):
    start = capture("a", call(options=Options(sequence_id=7, flags=SEQUENCE_START)), status="")
    later = capture("b", call(options=Options(sequence_id=7), start_ns=1), status="")

    assert "was not captured" in " ".join(plan(later).notes)
    assert plan(later, start).earlier == [start.request]


def test_an_older_capture_leaves_out_the_failed_requests_of_its_sequence(plan):
    start = capture("a", call(options=Options(sequence_id=7, flags=SEQUENCE_START)), status="")
    failed = capture("b", call(options=Options(sequence_id=7), start_ns=1, blamed=True), status="")
    failed.request.answers, failed.request.responses = Answers(), None
    later = capture("c", call(options=Options(sequence_id=7), start_ns=2), status="")

    planned = plan(later, start, failed)

    assert planned.earlier == [start.request]
    assert "leaves out 1 failed request" in " ".join(planned.notes)


def test_data_that_fits_no_array_is_refused(plan):
    with pytest.raises(ReplayError, match="does not fit"):
        plan(capture("a", call(inputs=[Tensor("IN", "INT32", (1,), b"x")])))


def test_a_warning_that_the_server_muted_is_allowed(plan):
    assert plan(capture("a", call(), muted=["nan_output"])).allowed == ["nan_output"]
