"""When a batching delay is worth a warning."""

import pytest

from harness.fake_process import tensors


def serve(gateway, *, batches=100, at_once=2, run_secs=0.001, delay_us=50_000, settings=""):
    batching = f"max_queue_delay_microseconds: {delay_us} {settings}"
    (worker,) = gateway.load("m", f"max_batch_size: 8 dynamic_batching {{ {batching} }}")
    for _ in range(batches):
        for _ in range(at_once):
            gateway.submit("m", tensors((1, 1), IN=1))
        gateway.loop.run_ready()
        if not worker.batches:
            gateway.loop.advance(delay_us / 1e6 + 0.0001)
        worker.finish(secs=run_secs)
    gateway.loop.advance(1)
    return gateway.findings


def test_a_delay_that_dwarfs_the_work_is_reported_with_its_setting(gateway):
    (finding,) = serve(gateway)

    assert (finding.code, finding.context["model"]) == ("batch_delay_wasted", "m")
    assert "wait 50 ms" in finding.message
    assert "hold 2.0 of them" in finding.message
    assert "`max_queue_delay_microseconds` from 50000" in finding.hint


@pytest.mark.parametrize(
    "traffic",
    [
        pytest.param({"at_once": 8}, id="full batches"),
        pytest.param({"settings": "preferred_batch_size: 2"}, id="a preferred size"),
        pytest.param({"at_once": 6, "run_secs": 0.02}, id="a delay that saves work"),
        pytest.param({"delay_us": 2000, "run_secs": 0.0001}, id="a short delay"),
        pytest.param({"batches": 60}, id="a few trials"),
    ],
)
def test_a_delay_that_pays_or_costs_little_is_not(gateway, traffic):
    assert serve(gateway, **traffic) == []


def test_a_request_that_was_cancelled_before_it_ran_does_not_distort_the_times(gateway):
    batching = "dynamic_batching { max_queue_delay_microseconds: 50000 }"
    (worker,) = gateway.load("m", f"max_batch_size: 8 {batching}")
    for number in range(101):
        caller = gateway.send("m", 1)
        gateway.loop.advance(0.0501)
        if number == 50:
            caller.cancel()
            gateway.loop.advance(0.001)
        worker.finish(secs=0.001)
    gateway.loop.advance(1)

    (finding,) = (each for each in gateway.findings if each.code == "batch_delay_wasted")
    assert finding.message.endswith("run in 1.0 ms")
