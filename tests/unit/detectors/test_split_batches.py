"""When requests that cannot share a batch are worth a warning."""

import itertools

import pytest

from clearspan_engines.protocol.frames import SEQUENCE_START
from harness import NUMBERS, ensemble, inp, out, param, step
from harness.fake_process import tensors

BATCHING = "max_batch_size: 8 dynamic_batching {}"
RAGGED = inp("IN", "INT32", [-1], "allow_ragged_batch: true") + out("OUT", "INT32", [-1])


def row(length):
    return tensors((1, 1), IN=[1] * length)


def run(gateway, worker, requests, *, at_once=8, model="m"):
    """Send the requests in waves, and then let the detectors look."""
    callers = []
    for start in range(0, len(requests), at_once):
        callers += [gateway.submit(model, inputs) for inputs in requests[start : start + at_once]]
        gateway.loop.run_ready()
        while not callers[-1].is_done:
            worker.finish() if worker.batches else gateway.loop.advance(0.1)
    gateway.loop.advance(1)
    return callers


def uneven(count=64):
    return [row(1 + index % 16) for index in range(count)]


@pytest.mark.parametrize("delay_us", [0, 500, 100_000])
def test_uneven_lengths_are_reported_with_the_input_and_two_of_its_shapes(gateway, delay_us):
    config = f"max_batch_size: 8 dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"
    (worker,) = gateway.load("m", config)

    callers = run(gateway, worker, uneven())

    (finding,) = gateway.findings
    assert finding.code == "batches_split_by_shape"
    assert [finding.context[key] for key in ("model", "version", "tensor")] == ["m", "1", "IN"]
    assert all(str(shape) in finding.message for shape in finding.context["input_shapes"])
    assert "`allow_ragged_batch: true` on `IN`" in finding.hint
    assert not any(caller.record.findings for caller in callers)


def test_a_standing_fault_is_reported_once_a_minute_and_not_after_it_has_ended(gateway):
    (worker,) = gateway.load("m", BATCHING)
    for _ in range(70):
        run(gateway, worker, uneven(40))
    assert len(gateway.findings) == 2

    gateway.loop.advance(60)
    count = len(gateway.findings)
    gateway.loop.advance(600)
    assert len(gateway.findings) == count


def test_the_step_of_an_ensemble_is_blamed(gateway):
    (worker,) = gateway.load("m", BATCHING)
    config = f"max_batch_size: 8 {NUMBERS}"
    gateway.assemble(ensemble("over", config, step("m", {"IN": "IN"}, {"OUT": "OUT"})))

    run(gateway, worker, uneven(), model="over")

    assert [finding.context["model"] for finding in gateway.findings] == ["m"]


@pytest.mark.parametrize("io", [NUMBERS, RAGGED])
def test_an_engine_that_concatenates_needs_padding_even_for_a_ragged_input(gateway, io):
    (worker,) = gateway.load("m", f'backend: "onnxruntime" {BATCHING}', io=io)

    run(gateway, worker, uneven())

    (finding,) = gateway.findings
    assert finding.hint.startswith("pad `IN` with the parameter `CLEARSPAN_PAD`, as in `IN=0`")


@pytest.mark.parametrize("backend", ["", 'backend: "onnxruntime"'])
def test_a_model_that_pads_is_told_only_of_the_input_that_it_left_out(gateway, backend):
    config = f"{backend} {BATCHING} {param('CLEARSPAN_PAD', 'IN=0')}"
    config += param("CLEARSPAN_TRIM", "OUT=IN")
    io = NUMBERS + inp("MASK", "INT32", [-1], "optional: true")
    (worker,) = gateway.load("m", config, io=io)
    run(gateway, worker, uneven())
    assert gateway.findings == []

    run(gateway, worker, [tensors((1, 1), IN=[1] * n, MASK=[1] * n) for n in range(1, 65)])

    (finding,) = gateway.findings
    assert finding.context["tensor"] == "MASK"


def test_an_optional_input_that_comes_and_goes_is_named(gateway):
    io = NUMBERS + inp("MASK", "INT32", [1], "optional: true")
    (worker,) = gateway.load("m", BATCHING, io=io)

    run(gateway, worker, [row(1), tensors((1, 1), IN=1, MASK=1)] * 32)

    (finding,) = gateway.findings
    assert (finding.context["tensor"], finding.hint[:11]) == ("MASK", "send `MASK`")


def test_a_ragged_input_is_not_blamed_for_an_optional_one(gateway):
    io = RAGGED + inp("MASK", "INT32", [1], "optional: true")
    io += 'batch_output { target_name: "OUT" source_input: "IN" }'
    (worker,) = gateway.load("m", f'backend: "onnxruntime" {BATCHING}', io=io)

    run(gateway, worker, [row(2), tensors((1, 1), IN=1, MASK=1)] * 32)

    (finding,) = gateway.findings
    assert finding.context["tensor"] == "MASK"


@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 8 }"])
@pytest.mark.parametrize("is_uneven", [True, False])
def test_sequences_are_watched_too(gateway, strategy, is_uneven):
    (worker,) = gateway.load("m", f"max_batch_size: 8 sequence_batching {{ {strategy} }}")

    for _, id in itertools.product(range(8), range(1, 9)):
        gateway.submit("m", row(id if is_uneven else 3), sequence_id=id, flags=SEQUENCE_START)
    gateway.loop.run_ready()
    while worker.batches:
        worker.finish()
    gateway.loop.advance(1)

    assert gateway.codes() == ["batches_split_by_shape"] * is_uneven


@pytest.mark.parametrize(
    ("io", "requests", "at_once"),
    [
        pytest.param(NUMBERS, uneven(200), 1, id="never at the same time"),
        pytest.param(RAGGED, uneven(200), 8, id="ragged in Python"),
        pytest.param(NUMBERS, [row(1 + n // 4) for n in range(200)], 8, id="in buckets"),
        pytest.param(NUMBERS, [row(2 if n % 5 else 9) for n in range(400)], 8, id="some odd ones"),
        pytest.param(NUMBERS, uneven(24), 8, id="one short burst"),
    ],
)
def test_healthy_traffic_of_many_shapes_is_not_reported(gateway, io, requests, at_once):
    (worker,) = gateway.load("m", BATCHING, io=io)

    run(gateway, worker, requests, at_once=at_once)

    assert gateway.findings == []


def test_requests_too_large_to_share_a_batch_are_not_blamed_on_their_shapes(gateway):
    (worker,) = gateway.load("m", BATCHING)
    requests = uneven()
    for (tensor,) in requests:
        tensor.shape, tensor.data = (5, tensor.shape[1]), tensor.data * 5

    run(gateway, worker, requests)

    assert "batches_split_by_shape" not in gateway.codes()
