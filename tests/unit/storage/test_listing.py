"""A request that crossed servers is listed once, and nothing that a filter matches is lost."""

import pytest

from clearspan.storage.blocks import Tier
from clearspan.storage.listing import list_requests
from clearspan.storage.packing import make_blocks
from clearspan.storage.queries import TraceFilter
from clearspan.storage.store_writer import StoreBacklog
from clearspan.tracing.ids import inner_span_id
from clearspan.tracing.records import Fold, Record, Step
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT

MS = 10**6


def request(number, start_ms, took_ms=5, model="m"):
    steps = [Step(1, model, "1", "", 1, (), [])]
    ids = f"{number:016x}", f"{number:032x}"
    wall_ns = 1_700_000_000_000 * MS + start_ms * MS
    return Record(*ids, "grpc", "", model, wall_ns, 1, steps, end_ns=1 + took_ms * MS, server="gw")


def part_of(caller, number, start_ms, step=1):
    part = request(number, start_ms, 1, "on_node")
    part.trace_id, part.parent_id = caller.trace_id, inner_span_id(caller.span_id, step, "execute")
    part.server, part.caller = "node", caller.server
    return part


def listed(records, running=(), **wanted):
    store = StoreBacklog(1 << 30)
    for record in records:
        store.add(list(make_blocks(Tier.NOTABLE if record.findings else Tier.HEALTHY, [record])))
    return [int(r.span_id, 16) for r in list_requests(store, TraceFilter(**wanted), running)]


@pytest.mark.parametrize("node_clock_ms", [0, 3000, -3000])
def test_the_limit_is_filled_with_callers_though_the_nodes_clock_differs(node_clock_ms):
    callers = [request(n, 10 * n) for n in range(1, 51)]
    parts = [
        part_of(caller, 1000 * copy + n, 10 * n + 1 + node_clock_ms)
        for n, caller in enumerate(callers, 1)
        for copy in (1, 2, 3)
    ]
    assert listed(callers + parts, limit=4) == [50, 49, 48, 47]


def test_a_part_is_listed_if_its_caller_is_not_stored():
    assert listed([part_of(request(1, 0), 2, 1), request(3, 10)]) == [3, 2]


def test_a_running_caller_stands_for_its_finished_parts():
    caller = request(1, 0)
    caller.end_ns = 0
    assert listed([part_of(caller, 2, 1)], [caller]) == [1]


@pytest.mark.parametrize("wanted", [{"model": "on_node"}, {"code": "nan_output"}])
def test_a_filter_that_only_the_part_passes_finds_the_part(wanted):
    caller = request(1, 0)
    part = part_of(caller, 2, 1)
    part.findings = [NAN_OUTPUT("it holds NaN", "")]
    assert listed([caller, part], limit=1, **wanted) == [2]


def test_a_clients_requests_that_share_a_trace_are_all_listed():
    requests = [request(n, 10 * n) for n in (1, 2, 3)]
    for each in requests:
        each.trace_id, each.parent_id = "a" * 32, "b" * 16
    assert listed(requests, limit=2) == [3, 2]


def test_the_parts_of_folded_steps_are_left_out_but_not_another_gateways():
    stream = request(1, 0, took_ms=100)
    stream.steps[0].folds = [Fold("on_node", 1, count=500)]
    folded, foreign = part_of(stream, 2, 10, step=77), part_of(stream, 3, 20, step=78)
    foreign.caller = "another"
    assert listed([stream, folded, foreign]) == [1, 3]
