"""Times `clearspan traces` and `clearspan why` with a million requests recorded.

    .venv/bin/python benchmarks/store.py [--requests N] [--redis]

Sending a million requests would take minutes. So a real server records 500, and copies of those,
each with its own ids and times, go through the server's own writer into a store of the default
size. One in a thousand has failed. The times include starting Python.
"""

import argparse
import asyncio
import copy
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from clearspan.settings import Settings
from clearspan.storage.queries import TraceFilter, search
from clearspan.storage.sqlite_store import FILE_NAME, SqliteStore
from clearspan.storage.trace_store import open_trace_store
from e2e.stores.samples import PICKY, ask
from harness import Server
from harness.launch import CLEARSPAN
from harness.redis_process import RedisProcess

RUNS = 5
GOAL_SECS = 1.0
NS_BETWEEN_REQUESTS = 1_000_000


def record_samples(folder):
    with Server(folder, [PICKY]) as server:
        for value in range(-1, 499):
            ask(server, value)
    store = SqliteStore.open_to_read(folder / ".clearspan")
    healthy = search(store, TraceFilter(outcome="ok", kind="http", limit=500))
    return healthy, search(store, TraceFilter(outcome="error"))[0]


async def fill(settings, healthy, failed, count):
    """Returns the oldest record. Every other request has the same request id."""
    trace_store = open_trace_store(settings, lambda finding: print(finding.message))
    rng, first_ns = random.Random(0), time.time_ns() - count * NS_BETWEEN_REQUESTS
    for number in range(count):
        record = copy.copy(failed if number % 1000 == 999 else healthy[number % len(healthy)])
        record.span_id, record.trace_id = rng.randbytes(8).hex(), rng.randbytes(16).hex()
        record.request_id = "same" if number % 2 else f"order-{number}"
        record.wall_ns = first_ns + number * NS_BETWEEN_REQUESTS + rng.randrange(10**6)
        record.revision = 0
        trace_store.keep(record)
        if number == 0:
            oldest = record
        if number % 100 == 99:
            await asyncio.sleep(0.002)  # at most 50,000 a second, which the store must keep up with
    await trace_store.close()
    print(f"{count:,} requests recorded, {trace_store.dropped.total():,} dropped")
    return oldest


def slowest_command(source, oldest, env):
    commands = [
        ["traces"],
        ["traces", "--status", "error"],
        ["traces", "--code", "stall"],  # which nothing matches
        ["why"],
        ["why", oldest.span_id],
        ["why", oldest.trace_id[:10]],
        ["why", oldest.request_id],
        ["why", "same"],
    ]
    medians = []
    for command in commands:
        times = []
        for _ in range(RUNS):
            started = time.monotonic()
            subprocess.run([CLEARSPAN, *command, *source], env=env, check=True, capture_output=True)
            times.append(time.monotonic() - started)
        medians.append(statistics.median(times))
        print(f"  {' '.join(command):<24} median {medians[-1]:.2f} s, worst {max(times):.2f} s")
    return max(medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--redis", action="store_true", help="also read them through Redis")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisProcess(folder)) if arguments.redis else None
        state_dir = folder / "state"
        settings = Settings(state_dir=state_dir, redis_url=redis.url if redis else "")
        oldest = asyncio.run(fill(settings, *record_samples(folder), arguments.requests))
        print(f"{FILE_NAME}: {(state_dir / FILE_NAME).stat().st_size >> 20} MiB")
        servers = {"a running server": ["--state-dir", str(state_dir)]}
        if redis:
            print(f"Redis: {redis.client.info('memory')['used_memory'] >> 20} MiB")
            servers["another server, through Redis"] = ["--redis-url", redis.url]
        slowest = []
        for title, flags in servers.items():
            with Server(folder, [PICKY], flags) as server:
                print(f"From {title}:")
                source = ["--url", server.address["http"]]
                slowest.append(slowest_command(source, oldest, server.env))
        print("From a stopped server's folder:")
        slowest.append(slowest_command(["--state-dir", str(state_dir)], oldest, server.env))
    return int(max(slowest) > GOAL_SECS)


if __name__ == "__main__":
    sys.exit(main())
