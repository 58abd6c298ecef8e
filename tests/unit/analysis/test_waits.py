"""Each wait is given its real reason. The traces come from real schedulers on a fake clock."""

import io
import random
from types import SimpleNamespace

import pytest
from rich.console import Console

from clearspan.analysis import neighbours, verdict
from clearspan.analysis.critical_path import critical_path
from clearspan.analysis.documents import trace_document
from clearspan.analysis.tree import tree_of
from clearspan.render.explanation import timing
from clearspan.render.terminal.why import render_why
from clearspan.storage.queries import Match
from clearspan.tracing import waits
from clearspan.tracing.records import Step
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START
from harness import ensemble, inp, out, step
from harness.fake_process import tensors
from harness.memory_gateway import FakeAccount
from harness.repository import NUMBERS

MS = 10**6
SEQUENCES = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 60000000 }"
ANY_LENGTH = inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1])
NO_STORE = SimpleNamespace(scan=lambda _: iter(()))


def send(gateway, *arguments, **options):
    """Send a request whose record ends with its last response, and follows the fake clock."""
    caller = gateway.submit(*arguments, **options)
    caller.record.wall_ns = caller.record.start_ns
    caller.on_response = lambda response: response.final and caller.end()
    gateway.loop.run_ready()
    return caller


def explain(gateway, caller):
    """Return a request's verdict, with the page's `text` and each stage's time in `ms`."""
    match = Match(caller.record, 0)
    others = [record for record in gateway.stored if record.kind != "load"]
    baseline = {"usual": None, "steps": neighbours.neighbour_documents(NO_STORE, match, others)}
    trace = trace_document(match, private=True)
    found = verdict.verdict_document(trace, baseline)
    console = Console(file=io.StringIO(), width=80)
    console.print(render_why(trace, baseline))
    ms = {part["stage"]: round(part["ns"] / MS) for part in found["critical_path"]}
    return found | {"text": " ".join(console.file.getvalue().split()), "ms": ms}


def warm(gateway, config="", **options):
    """Load `m`, and use each instance once, for so long that nothing is sent ahead to it."""
    workers = gateway.load("m", config, **options)
    for _ in workers:
        send(gateway, "m", 0)
    gateway.loop.advance(1)
    for worker in workers:
        worker.finish(secs=0.1)
    return workers


def test_a_request_that_does_not_wait_records_nothing(gateway):
    (worker,) = warm(gateway)
    caller = send(gateway, "m", 1)
    worker.finish()

    assert caller.step.events is None


def test_a_wait_behind_other_requests_is_load(gateway):
    (worker,) = warm(gateway)
    first, _, last = (send(gateway, "m", value) for value in range(3))
    for secs in (0.3, 0.1, 0.1):
        worker.finish(secs=secs)

    found = explain(gateway, last)

    assert (found["reason"], found["ms"]) == ("load", {"busy_instance": 400, "execute": 100})
    assert found["step"]["ahead"][0]["span_id"] == first.record.span_id
    assert "raise `count`" in found["text"]


def delay_restarts(gateway, monkeypatch):
    """Return a future, until whose result no replacement of a worker of `m` loads."""
    pool = gateway.model("m").pool
    respawn, may_load = pool._respawn, gateway.loop.create_future()

    async def respawn_later(*arguments):
        await may_load
        return await respawn(*arguments)

    monkeypatch.setattr(pool, "_respawn", respawn_later)
    return may_load


def test_a_wait_for_a_restart_and_for_its_backlog_never_mentions_count(gateway, monkeypatch):
    (worker,) = warm(gateway)
    may_load = delay_restarts(gateway, monkeypatch)
    send(gateway, "m", 0)
    queued = send(gateway, "m", 1)
    worker.begin()
    worker.crash()
    gateway.loop.advance(1)
    during = send(gateway, "m", 2)
    gateway.loop.advance(2)
    may_load.set_result(None)
    gateway.loop.run_ready()
    after = send(gateway, "m", 3)
    for _ in range(3):
        gateway.processes["m"][-1].finish(secs=0.1)

    found = [explain(gateway, caller) for caller in (queued, during, after)]

    assert [each["ms"] for each in found] == [
        {"instance_restart": 3000, "execute": 100},
        {"instance_restart": 2000, "busy_instance": 100, "execute": 100},
        {"busy_instance": 200, "execute": 100},
    ]
    for each in found:
        assert each["reason"] == "restart"
        assert "restart" in each["text"] and "count" not in each["text"]


@pytest.mark.parametrize(("restart_secs", "reason"), [(0.4, "load"), (2.5, "restart")])
def test_a_backlog_is_blamed_on_a_restart_only_if_that_was_long(
    gateway, monkeypatch, restart_secs, reason
):
    (worker,) = warm(gateway)
    may_load = delay_restarts(gateway, monkeypatch)
    *_, before = (send(gateway, "m", value) for value in range(32))
    worker.begin()
    worker.crash()
    gateway.loop.advance(restart_secs)
    may_load.set_result(None)
    gateway.loop.run_ready()
    after = send(gateway, "m", 0)
    for _ in range(32):
        gateway.processes["m"][-1].finish(secs=0.1)

    assert [explain(gateway, caller)["reason"] for caller in (before, after)] == [reason] * 2


def test_a_restart_takes_only_its_share_of_a_wait_while_other_instances_serve(gateway, monkeypatch):
    lost, *others = warm(gateway, instances=4)
    delay_restarts(gateway, monkeypatch)
    lost.crash()
    gateway.loop.run_ready()
    *_, last = (send(gateway, "m", value) for value in range(4))
    for worker in others:
        worker.begin()
    gateway.loop.advance(4)
    for worker in others:
        while worker.batches:
            worker.finish(secs=0)

    found = explain(gateway, last)

    assert found["ms"] == {"instance_restart": 1000, "busy_instance": 3000}
    assert found["reason"] == "load"


@pytest.mark.parametrize("pauses", [2, 100])
def test_the_time_between_two_pauses_is_not_backpressure(pauses):
    step = Step(0, "m", "1", "", MS, (), [])
    for pause in range(1, pauses + 1):
        waits.begin_wait(step, "backpressure", 10 * pause * MS)
        waits.begin_wait(step, "backpressure", (10 * pause + 1) * MS)
        waits.end_wait(step, "backpressure", (10 * pause + 2) * MS)
    step.begun_ns = 2000 * MS

    assert waits.queue_waits(step) == ({"backpressure": 2 * pauses * MS}, 0)
    assert len(step.events) <= 16


def test_a_wait_behind_a_first_call_that_was_large_is_load(gateway):
    (worker,) = gateway.load("m", io=ANY_LENGTH)
    _, last = (send(gateway, "m", tensors((1,), IN=[1] * length)) for length in (250, 1))
    for secs in (3, 0.1):
        worker.finish(secs=secs)

    assert explain(gateway, last)["reason"] == "load"


def test_a_wait_for_a_sequence_slot_is_told_from_one_for_its_own_sequence(gateway):
    (worker,) = gateway.load("m", SEQUENCES)
    send(gateway, "m", 1, sequence_id=1, flags=SEQUENCE_START)
    second = send(gateway, "m", 2, sequence_id=1)
    other = send(gateway, "m", 3, sequence_id=2, flags=SEQUENCE_START)
    worker.finish(secs=0.5)
    worker.finish(secs=0.1)
    gateway.loop.advance(2)
    send(gateway, "m", 4, sequence_id=1, flags=SEQUENCE_END)
    worker.finish(secs=0.1)
    worker.finish(secs=0.1)

    in_order, in_backlog = explain(gateway, second), explain(gateway, other)

    assert in_order["ms"] == {"sequence_order": 500, "execute": 100}
    assert in_backlog["ms"] == {"sequence_slot": 2700, "execute": 100}
    assert "an earlier request of its sequence" in in_order["text"]
    assert "more slots" in in_backlog["text"]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("", {}),
        ("max_batch_size: 2 dynamic_batching {}", {}),
        (SEQUENCES, {"sequence_id": 1, "flags": SEQUENCE_START}),
    ],
    ids=["fifo", "dynamic", "sequence"],
)
def test_backpressure_is_neither_a_busy_instance_nor_a_batching_delay(gateway, config, options):
    (worker,) = gateway.load("m", config)
    caller = send(gateway, "m", 1, account=(account := FakeAccount(is_blocked=True)), **options)
    gateway.loop.advance(2)
    account.unblock()
    gateway.loop.run_ready()
    worker.finish(secs=0.1)

    found = explain(gateway, caller)

    assert (found["reason"], found["ms"]) == (
        "backpressure",
        {"backpressure": 2000, "execute": 100},
    )
    assert "not reading its responses" in found["text"]


@pytest.mark.parametrize("delay_us", [0, 1000])
@pytest.mark.parametrize(("lengths", "reason"), [((1, 2, 3, 4, 5), "shapes"), ((1,) * 9, "load")])
def test_shapes_that_cannot_batch_are_told_from_full_batches(gateway, delay_us, lengths, reason):
    config = f"max_batch_size: 4 dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"
    (worker,) = warm(gateway, config, io=ANY_LENGTH)
    send(gateway, "m", 0)
    gateway.loop.advance(0.002)
    callers = [send(gateway, "m", tensors((1, 1), IN=[1] * length)) for length in lengths]
    while worker.batches:
        worker.finish(secs=0.1)

    found = explain(gateway, callers[-1])

    assert found["reason"] == reason
    assert ("allow_ragged_batch" in found["text"]) == (reason == "shapes")


@pytest.mark.parametrize(("first_secs", "reason"), [(3, "first_use"), (0.1, "load")])
def test_a_wait_behind_a_first_call_is_first_use_only_if_that_was_long(gateway, first_secs, reason):
    (worker,) = gateway.load("m")
    *_, last = (send(gateway, "m", value) for value in range(3))
    for secs in (first_secs, 0.1, 0.1):
        worker.finish(secs=secs)

    found = explain(gateway, last)

    assert found["reason"] == reason
    assert ("model_warmup" in found["text"]) == (reason == "first_use")


def test_a_response_that_is_held_for_its_turn_is_not_in_transfer(gateway):
    config = "max_batch_size: 1 dynamic_batching { preserve_ordering: true }"
    slow, quick = warm(gateway, config, instances=2)
    _, second = send(gateway, "m", 1), send(gateway, "m", 2)
    quick.finish(secs=0.1)
    slow.finish(secs=1)

    assert explain(gateway, second)["ms"] == {"execute": 100, "response_order": 1000}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_request_is_not_named_as_blocking_itself(gateway, batch_size):
    """If a batch makes the calls, each member's trace has them all, so none blocks another."""
    (callee,) = warm(gateway)
    config = f"max_batch_size: {batch_size} dynamic_batching {{ max_queue_delay_microseconds: 9 }}"
    (outer,) = gateway.load("outer", config)
    caller, *_ = (send(gateway, "outer", value) for value in range(batch_size))
    for value in range(4):
        outer.invoke(outer.begin(), "m", value, blocking=False)
    for _ in range(4):
        callee.finish(secs=0.1)
    outer.finish()

    found = explain(gateway, caller)

    assert (found["reason"], found["step"]["ahead"]) == ("own_calls", [])
    assert "held the instance" not in found["text"]


def test_its_own_calls_in_one_batch_are_not_other_requests(gateway):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 9 }"
    (callee,) = gateway.load("m", config)
    io = inp("IN", "INT32", [1]) + out("A", "INT32", [1]) + out("B", "INT32", [1])
    steps = (step("m", {"IN": "IN"}, {"OUT": name}) for name in "AB")
    gateway.assemble(ensemble("both", "max_batch_size: 2\n" + io, *steps))
    caller = send(gateway, "both", 1)
    callee.finish(secs=0.1)

    found = explain(gateway, caller)

    assert (found["step"]["batch"]["size"], found["step"]["batch"]["mates"]) == (2, [])
    assert "other request" not in found["text"]


def test_the_profile_is_shown_with_no_baseline_and_beside_a_warning(gateway, monkeypatch):
    monkeypatch.setattr(verdict, "profile_summary", lambda step: {"model": step.name})
    monkeypatch.setattr(timing, "profile_notes", lambda p: [f"a line of {p['model']}"] if p else [])
    (worker,) = gateway.load("m")
    caller = send(gateway, "m", 1)
    gateway.recorder.report(NAN_OUTPUT("it holds NaN", "", model="m"), caller.record)
    worker.finish(secs=0.3)

    assert "note: a line of m" in explain(gateway, caller)["text"]


@pytest.mark.parametrize("seed", range(25))
def test_the_stages_of_any_request_and_step_add_up_and_have_honest_names(gateway, seed):
    """Random traffic meets backpressure, crashes and cancellations in an ensemble."""
    chance = random.Random(seed)
    batching = "dynamic_batching { max_queue_delay_microseconds: 3000 preserve_ordering: true }"
    gateway.load("a", f"max_batch_size: 3 {batching}", instances=2)
    gateway.load("b", "max_batch_size: 3")
    steps = step("a", {"IN": "IN"}, {"OUT": "mid"}), step("b", {"IN": "mid"}, {"OUT": "OUT"})
    gateway.assemble(ensemble("chain", "max_batch_size: 3\n" + NUMBERS, *steps))
    callers, account = [], FakeAccount()

    def busy_workers():
        workers = (worker for model in "ab" for worker in gateway.processes[model])
        return [worker for worker in workers if worker.batches and not worker.exited.is_set()]

    for _ in range(60):
        gateway.loop.advance(chance.random() / 200)
        roll, busy = chance.random(), busy_workers()
        if roll < 0.4:
            callers.append(send(gateway, "chain", 1, account=account))
        elif roll < 0.45:
            account.is_blocked = True
        elif roll < 0.55:
            account.unblock()
        elif roll < 0.6 and busy:
            chance.choice(busy).crash()
        elif roll < 0.63 and callers and not callers[-1].record.end_ns:
            callers[-1].cancel()
            callers[-1].end()
        elif busy:
            chance.choice(busy).finish(secs=chance.random() / 50)
    account.unblock()
    while not all(caller.record.end_ns for caller in callers):
        gateway.loop.advance(0.05)
        for worker in busy_workers():
            worker.finish()

    assert callers
    for caller in callers:
        root = tree_of(trace_document(Match(caller.record, 0), private=True))
        for node in (root, *root.steps()):
            path = critical_path(node)
            assert sum(part.ns for part in path) == node.duration_ns
            # The fake workers copy nothing and answer at once, so no time is spent in transfer.
            assert "transfer" not in {part.stage for part in path}
            if queue := node.stage("queue"):
                shares = [ns for key, ns in queue.span["attributes"].items() if key.endswith("_ns")]
                assert sum(shares) == queue.duration_ns
