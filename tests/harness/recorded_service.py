"""Writes simulated requests and loads into a state folder, as a server would have."""

import time

from clearspan.storage.blocks import RECORDS_PER_BLOCK, Tier
from clearspan.storage.history.rows import change_row, summary_row
from clearspan.storage.history.sqlite_history import SqliteHistory
from clearspan.storage.packing import make_blocks
from clearspan.storage.sqlite_store import SqliteStore
from clearspan.tracing.changes import Change

from .simulated_service import EPOCH_NS, SECOND_NS, summarize


class RecordedService:
    """A state folder in which a simulation of `secs` seconds has just ended."""

    def __init__(self, folder, secs):
        self.history = SqliteHistory(folder, 256 << 20)
        self._traces = SqliteStore(folder, 2 << 30)
        self.start_ns = (time.time_ns() // SECOND_NS - secs) * SECOND_NS

    def load(self, model, at=0, version="1", config=""):
        wall_ns = self.start_ns + at * SECOND_NS
        digest, serving = f"hash{version}", (version,)
        change = Change("load", wall_ns, "a:8000", model, version, digest, config, serving)
        self.history.write([change_row(change)])

    def add(self, records, period_secs=1):
        records = sorted(records, key=lambda record: record.end_wall_ns)
        for record in records:
            record.wall_ns += self.start_ns - EPOCH_NS
        self.history.write(list(map(summary_row, summarize(records, period_secs))))
        blocks = []
        for tier, has_error in ((Tier.HEALTHY, False), (Tier.FAILED, True)):
            group = [record for record in records if bool(record.error) == has_error]
            for start in range(0, len(group), RECORDS_PER_BLOCK):
                blocks += make_blocks(tier, group[start : start + RECORDS_PER_BLOCK])
        self._traces.append(blocks)

    def close(self):
        self._traces.close()
