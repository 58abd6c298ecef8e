"""Several processes' budgets over one table behave as one process's budget does."""

import os
import random

import pytest

from clearspan.frontends.admission import Budget, Reservation
from clearspan.server.frontend_processes.counters import CounterTable, PortCounters, SharedBudget
from clearspan.settings import Settings
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.shared_memory import create_file

MIB = 1 << 20
SETTINGS = Settings(max_model_inflight_bytes=2 * MIB, max_inflight_bytes=5 * MIB)
NUMBERS = {"a": 1, "b": 2, "c": 3, "d": 4}


@pytest.fixture
def tables():
    descriptor = create_file()
    yield [CounterTable(descriptor, 3, row) for row in range(3)]
    os.close(descriptor)


def refusal(reservation, size):
    try:
        reservation.hold(size)
    except Fault as fault:
        return fault.finding.message
    return None


@pytest.mark.parametrize("seed", range(5))
def test_the_same_requests_are_refused_wherever_they_arrive(tables, seed):
    rng, single = random.Random(seed), Budget(SETTINGS, NUMBERS)
    shared = [SharedBudget(SETTINGS, NUMBERS, table, NUMBERS) for table in tables]
    held, refused = [], 0
    for _ in range(400):
        if held and rng.random() < 0.35:
            for reservation in held.pop(rng.randrange(len(held))):
                reservation.release()
        else:
            model, size = rng.choice(list(NUMBERS)), rng.randrange(MIB)
            held.append([Reservation(budget, model) for budget in (single, rng.choice(shared))])
            expected, found = (refusal(reservation, size) for reservation in held[-1])
            assert found == expected
            refused += expected is not None
        assert {budget.in_flight.total for budget in shared} == {single.in_flight.total}
    assert refused


def test_what_a_dead_process_held_is_forgotten(tables):
    scheduler, dead, alive = (SharedBudget(SETTINGS, NUMBERS, t, NUMBERS) for t in tables)
    dead.in_flight.add("d", 100)
    alive.in_flight.add("d", 7)
    PortCounters(tables[1], "grpc").tell_admitted(5)

    tables[0].clear_row(1, len(NUMBERS))

    assert (scheduler.in_flight.total, scheduler.in_flight.of("d")) == (7, 7)
    assert PortCounters(tables[2], "grpc").admitted() == 0


def test_a_connection_on_its_way_counts_towards_a_front_ends_load(tables):
    own, seen = PortCounters(tables[1], "http"), PortCounters(tables[0], "http")
    own.tell_received()
    own.tell_admitted(1)

    assert seen.load_of(1, sent=3) == 3
    assert PortCounters(tables[0], "grpc").load_of(1, sent=0) == 0
