"""When a slow first request is blamed on the lack of a warm-up."""

from types import SimpleNamespace

import pytest

from clearspan.detectors import slow_first_request
from clearspan.detectors.base import WatchedModel
from clearspan.detectors.slow_first_request import SlowFirstRequest
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from harness import DECOUPLED, NUMBERS, ensemble, step
from harness.fake_process import tenfold, tensors

QUICK = [0.02] * 5


@pytest.fixture(autouse=True)
def cpu_wait(monkeypatch):
    """How long the workers have waited for a CPU."""
    wait = SimpleNamespace(ns=0)
    monkeypatch.setattr(slow_first_request, "run_queue_wait_ns", lambda _: wait.ns)
    return wait


def run(gateway, worker, times, *, length=4, model="m", answer=tenfold, **options):
    for secs in times:
        gateway.send(model, tensors(IN=[1] * length), **options)
        worker.finish(answer, secs=secs)
    gateway.loop.advance(1)


def test_it_is_reported_once_with_both_times(gateway):
    (worker,) = gateway.load("m")

    run(gateway, worker, [3, *QUICK])
    gateway.loop.advance(100)
    run(gateway, worker, [3, *QUICK])

    (finding,) = gateway.findings
    assert finding.code == "slow_first_request"
    assert "ran for 3.0 s, but later ones of like size take 20 ms" in finding.message
    assert "model_warmup" in finding.hint and "count" not in finding.hint


def test_a_second_slow_run_raises_the_count_in_the_hint(gateway):
    (worker,) = gateway.load("m")

    run(gateway, worker, [2, 3, *QUICK])

    assert "`count: 2`" in gateway.findings[0].hint


def test_each_instance_may_have_a_slow_first_request(gateway):
    workers = gateway.load("m", instances=4)

    for worker, secs in zip(workers * 2, [2] * 4 + [0.01] * 4, strict=True):
        run(gateway, worker, [secs])

    assert gateway.codes() == ["slow_first_request"]


def test_the_step_of_an_ensemble_is_blamed(gateway):
    (worker,) = gateway.load("m")
    gateway.assemble(ensemble("over", NUMBERS, step("m", {"IN": "IN"}, {"OUT": "OUT"})))

    run(gateway, worker, [3, *QUICK], model="over")

    assert [finding.context["model"] for finding in gateway.findings] == ["m"]


def test_a_callee_is_blamed_and_the_model_that_waited_for_it_is_not(gateway):
    (outer,), (inner,) = gateway.load("outer"), gateway.load("inner")

    for secs in (3, *QUICK):
        gateway.send("outer", 1)
        outer.invoke(outer.begin(), "inner", 1)
        inner.finish(secs=secs)
        outer.finish()
    gateway.loop.advance(1)

    assert [finding.context["model"] for finding in gateway.findings] == ["inner"]


@pytest.mark.parametrize(("start_secs", "length_secs", "count"), [(3, 0, 1), (0.02, 3, 0)])
def test_a_stream_is_timed_to_its_first_response(gateway, start_secs, length_secs, count):
    (worker,) = gateway.load("m", DECOUPLED)

    for waits in [(start_secs, length_secs), *[(0.02, 0)] * 4]:
        gateway.send("m", 1)
        (request,) = worker.finish(None)
        for secs, is_final in zip(waits, (False, True), strict=True):
            gateway.loop.advance(secs)
            worker.respond(request, {"OUT": 1}, final=is_final)
    gateway.loop.advance(1)

    assert len(gateway.findings) == count


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([0.9, *QUICK], id="under a second"),
        pytest.param([4, 1, 1, 1, 1], id="a slow model"),
        pytest.param([3, 0.02, 0.02], id="too few to compare"),
        pytest.param([3, 0.02, 3, *QUICK], id="slow again"),
        pytest.param([3, 3, 3, 3, 3, *QUICK], id="slow for a while"),
        pytest.param([0.02, 3, *QUICK], id="not the first"),
    ],
)
def test_other_patterns_of_time_are_not_reported(gateway, times):
    (worker,) = gateway.load("m")

    run(gateway, worker, times)

    assert gateway.findings == []


@pytest.mark.parametrize(
    "difference",
    [
        pytest.param({"length": 400}, id="larger input"),
        pytest.param({"answer": lambda _: {"OUT": [1] * 400}}, id="larger output"),
        pytest.param({"parameters": {"steps": 500}}, id="other parameters"),
        pytest.param({"answer": lambda _: MODEL_ERROR("no", "")}, id="failed"),
    ],
)
def test_a_first_request_that_was_unlike_the_rest_is_not_reported(gateway, difference):
    (worker,) = gateway.load("m")

    run(gateway, worker, [3], **difference)
    run(gateway, worker, QUICK)

    assert "slow_first_request" not in gateway.codes()


def test_a_wait_in_the_queue_does_not_count(gateway):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 3000000 }"
    (worker,) = gateway.load("m", config)
    gateway.send("m", 1)
    gateway.loop.advance(3)
    worker.finish()

    for _ in range(5):
        gateway.send("m", 1)
        gateway.send("m", 1)
        worker.finish()
    gateway.loop.advance(1)

    assert gateway.findings == []


def test_a_wait_for_a_cpu_does_not_count(gateway, cpu_wait):
    (worker,) = gateway.load("m")
    cpu_wait.ns = 2_500_000_000

    run(gateway, worker, [3, *QUICK])

    assert gateway.findings == []


def test_a_model_that_has_a_warm_up_is_not_watched():
    config = SimpleNamespace(model_warmup=["a sample"])

    assert not SlowFirstRequest.applies_to(WatchedModel(None, config, "python", None, (1,)))
