"""When a wait for a sequence slot is worth a warning."""

import pytest

from clearspan_engines.findings.catalogue.workers import LOAD_FAILED
from clearspan_engines.protocol.frames import SEQUENCE_END as END
from clearspan_engines.protocol.frames import SEQUENCE_START as START

OLDEST = "oldest { max_candidate_sequences: 2 }"


def load(gateway, strategy="", *, rows=2, idle_secs=300, instances=1):
    idle = f"max_sequence_idle_microseconds: {idle_secs * 10**6}"
    config = f"max_batch_size: {rows} sequence_batching {{ {idle} {strategy} }}"
    return gateway.load("m", config, instances=instances)


def send(gateway, worker, id, flags=0):
    caller = gateway.send("m", 1, sequence_id=id, flags=flags)
    if worker.batches:
        worker.finish()
    return caller


@pytest.mark.parametrize(
    ("strategy", "rows", "setting"),
    [("", 2, "max_batch_size"), (OLDEST, 8, "max_candidate_sequences")],
)
def test_idle_holders_are_named_while_the_new_sequence_still_waits(
    gateway, strategy, rows, setting
):
    (worker,) = load(gateway, strategy, rows=rows)
    *_, waiting = [send(gateway, worker, id, START) for id in (71, "call-b", 73)]

    gateway.loop.advance(3)

    (finding,) = gateway.findings
    assert not waiting.is_done
    assert finding.code == "sequence_slots_full"
    assert "2 of them idle" in finding.message
    assert finding.message.endswith("sequence_id 71, 'call-b'")
    assert all(word in finding.hint for word in ("sequence_end", "300000000", setting))
    assert finding.context["example_span_id"] == waiting.record.span_id


def test_holders_that_are_in_use_lead_only_to_more_slots(gateway):
    (worker,) = load(gateway, rows=0)
    send(gateway, worker, 1, START)
    send(gateway, worker, 2, START)

    for _ in range(8):
        gateway.loop.advance(0.4)
        send(gateway, worker, 1)

    (finding,) = gateway.findings
    assert "all of them active" in finding.message
    assert "instance_group" in finding.hint and "sequence_end" not in finding.hint


def test_a_long_wait_is_reported_once_a_minute(gateway):
    (worker,) = load(gateway)
    for id in range(1, 20):
        send(gateway, worker, id, START)

    gateway.loop.advance(100)

    assert [finding.context["waiting_sequences"] for finding in gateway.findings] == [17, 17]


def test_full_slots_and_brief_waits_are_not_reported(gateway):
    (worker,) = load(gateway, rows=1)
    send(gateway, worker, 1, START)
    gateway.loop.advance(30)

    for id in range(2, 12):
        waiting = send(gateway, worker, id, START)
        gateway.loop.advance(1.5)
        send(gateway, worker, id - 1, END)
        worker.finish()
        assert waiting.is_done

    assert gateway.findings == []


def test_slots_that_went_with_a_worker_are_not_blamed_on_the_config(gateway):
    first, second = load(gateway, rows=1, instances=2)
    gateway.load_errors["m"] = LOAD_FAILED("it is broken", "")
    second.crash()
    send(gateway, first, 1, START)
    send(gateway, first, 2, START)

    gateway.loop.advance(10)

    assert "sequence_slots_full" not in gateway.codes()
