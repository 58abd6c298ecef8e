"""The blocks that wait in memory for a store."""

from clearspan.storage.blocks import Tier
from clearspan.storage.packing import make_blocks
from clearspan.storage.queries import TraceFilter, find, search
from clearspan.storage.store_writer import StoreBacklog
from e2e.stores.samples import record


def blocks(tier, records):
    return list(make_blocks(tier, records))


def test_it_is_bounded_drops_healthy_records_first_and_counts_them():
    backlog, failed = StoreBacklog(64 << 10), record("error")
    backlog.add(blocks(Tier.FAILED, [failed]))
    for _ in range(100):
        backlog.add(blocks(Tier.HEALTHY, [record() for _ in range(10)]))

    kept = search(backlog, TraceFilter(limit=2000))
    assert find(backlog, failed.span_id).record == failed
    assert backlog.dropped == 1001 - len(kept) > 500


def test_a_block_that_is_pushed_out_while_it_is_written_does_not_count_as_dropped():
    first, second = (blocks(Tier.HEALTHY, [record() for _ in range(50)]) for _ in range(2))
    backlog = StoreBacklog(first[0].size * 3 // 2)
    backlog.add(first)
    writing = backlog.next_to_write(1)

    backlog.add(second)
    backlog.remove(writing)

    assert (backlog.dropped, backlog.next_to_write(1)) == (0, second)
