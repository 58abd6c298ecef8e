"""Makes the stored sample of the history's current format, which later releases must still read.

    .venv/bin/python tests/e2e/service/make_fixture.py

Run it once for each new format version. A sample of a released format is never made again.
"""

import json
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from clearspan.storage.history.compaction import compact
from clearspan.storage.history.rows import FORMAT_VERSION
from clearspan.storage.history.sqlite_history import SqliteHistory
from clearspan.tracing.changes import Change
from harness.simulated_service import (
    EPOCH_NS,
    SECOND_NS,
    SimulatedHistory,
    Stage,
    arrivals,
    simulate,
)

FIELDS = ("model", "step", "version", "instance", "client", "status", "code", "input:X", "stage")
FIGURES = ("key", "count", "errors", "p50_ns", "p90_ns", "p99_ns", "mean_ns", "busy_ns")
DAY_SECS = 86_400
DEPLOY_SECS = 3 * DAY_SECS - 7200


def main():
    folder = Path(__file__).with_name(f"history-format-{FORMAT_VERSION}")
    folder.mkdir()
    rng, end = random.Random(0), 3 * DAY_SECS
    # A burst at each of these ages gives a row at each level.
    starts = [end - age for age in (end, DAY_SECS, 7100, 600, 10)]
    fields = {
        "client": lambda at: rng.choice(("shop", "news")),
        "length": lambda at: rng.randrange(9),
    }
    requests = [request for at in starts for request in arrivals(rng, at, at + 4, 15, **fields)]
    rank = Stage("rank", lambda r, _: 0.01 if r.at < DEPLOY_SECS else 0.04, 2)
    rank.version = lambda request: "1" if request.at < DEPLOY_SECS else "2"
    rank.fails = lambda request: not request.length
    records = simulate(rng, requests, Stage("tokenize", lambda r, _: 0.002), rank, model="search")
    deployed_ns = EPOCH_NS + DEPLOY_SECS * SECOND_NS
    changes = [
        Change("server_start", EPOCH_NS, "a:8000"),
        Change("load", EPOCH_NS, "a:8000", "search", "1", "hash1"),
        Change("load", EPOCH_NS, "a:8000", "rank", "1", "hash1", "max_batch_size: 4", ("1",), 4),
        Change("load", deployed_ns, "a:8000", "rank", "2", "hash2", "max_batch_size: 1", ("2",), 1),
    ]
    history, store = SimulatedHistory(records, changes), SqliteHistory(folder, 1 << 20)
    store.write(history.rows)
    list(compact(store, history.end_ns))
    stats = {
        by: [{key: group[key] for key in FIGURES} for group in history.stats(by, "", end).values()]
        for by in FIELDS
    }
    (folder / "stats.json").write_text(json.dumps(stats, indent=1) + "\n")


if __name__ == "__main__":
    main()
