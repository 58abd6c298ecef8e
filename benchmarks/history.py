"""Measures the history: the time and accuracy of its answers, its size, and its cost.

    .venv/bin/python benchmarks/history.py [answers] [size] [cost]

Sending a million requests would take minutes, and two weeks would take two weeks. So simulated
requests go through the server's own collector, store and compaction, with their clock set back.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from loads import HERE, HTTP_SMALL, measure_interleaved, only_model, serving
from msgspec.structs import replace

from clearspan.storage.history.compaction import RESOLUTIONS, compact
from clearspan.storage.history.rows import RowFilter, RowLevel, summary_row
from clearspan.storage.history.sqlite_history import FILE_NAME, SqliteHistory
from clearspan.storage.history.summaries import merge_summaries
from harness import simulated_service
from harness.launch import CLEARSPAN
from harness.simulated_service import SECOND_NS, Stage, arrivals, simulate, summarize

REQUESTS, SECONDS = 1_000_000, 1000
RUNS = 5
COST_ROUNDS = 40
COST_SECS = 5
MODELS, DAYS = 100, 14
CLIENTS = [f"tenant-{number}" for number in range(8)]


def traffic(rng, start, end, rate):
    """Eight clients send inputs of many lengths."""

    def length(at):
        return 1 + int(rng.lognormvariate(4, 0.8))

    return arrivals(rng, start, end, rate, length=length, client=lambda at: rng.choice(CLIENTS))


def stage(model, secs, **options):
    return Stage(model, lambda r, _: secs(r) * (1 + r.length / 100), 4, noise=0.3, **options)


def fill(folder):
    """Store a million requests to an ensemble with a bad deploy, and return their durations."""
    rng, store, durations = random.Random(0), SqliteHistory(folder, 256 << 20), []
    simulated_service.EPOCH_NS = time.time_ns() - SECONDS * SECOND_NS
    rank = stage("rank", lambda r: 0.004 if r.at < 600 else 0.016)
    rank.instances, rank.version = 48, lambda request: "1" if request.at < 600 else "2"
    stages = stage("tokenize", lambda r: 0.001), rank, stage("format", lambda r: 0.001)
    for second in range(0, SECONDS, 10):
        requests = traffic(rng, second, second + 10, REQUESTS / SECONDS)
        records = simulate(rng, requests, *stages, model="search")
        durations += [record.end_ns - record.start_ns for record in records]
        store.write(list(map(summary_row, summarize(records))))
    list(compact(store, simulated_service.EPOCH_NS + SECONDS * SECOND_NS))
    return durations


def worst_latency(server, is_over):
    body, _ = HTTP_SMALL.http_request()
    worst = 0
    while not is_over():
        started = time.monotonic()
        server.http.post(HTTP_SMALL.path(), content=body).raise_for_status()
        worst = max(worst, time.monotonic() - started)
    return worst


def time_commands(source, env):
    """Return the longest that any command took. The times include starting Python."""
    worst = 0
    for command in (
        ["stats"],
        ["stats", "--model", "search", "--by", "client"],
        ["stats", "--model", "search", "--by", "step"],
        ["why", "--model", "search"],
    ):
        times = []
        for _ in range(RUNS):
            started = time.monotonic()
            subprocess.run([CLEARSPAN, *command, *source], env=env, check=True, capture_output=True)
            times.append(time.monotonic() - started)
        median = statistics.median(times)
        print(f"  {' '.join(command):<36} median {median:.2f} s, worst {max(times):.2f} s")
        worst = max(worst, *times)
    return worst


def answers(folder):
    durations = fill(folder)
    print(f"{len(durations):,} requests to an ensemble of three steps")
    with serving(flags=["--state-dir", str(folder)]) as server:
        source, over, delays = ["--url", server.address["http"]], threading.Event(), []
        print("From a running server, while one client sends requests without pause:")
        client = threading.Thread(target=lambda: delays.append(worst_latency(server, over.is_set)))
        HTTP_SMALL.check(server)
        client.start()
        slowest = time_commands(source, server.env)
        over.set()
        client.join()
        print(f"  that client's slowest request took {delays[0] * 1000:.0f} ms")
        (group,) = server.debug("stats", model="search")["groups"]
        causes = server.debug("diagnosis", model="search")["causes"]
    print("From the stopped server's folder:")
    slowest = max(slowest, time_commands(["--state-dir", str(folder)], server.env))
    shares = (50, 90, 99)
    error = max(abs(group[f"p{s}_ns"] / np.percentile(durations, s) - 1) for s in shares)
    print(f"Percentiles are within {error:.2%} of exact. The causes: {[c['kind'] for c in causes]}")
    is_right = group["count"] == len(durations) and [c["kind"] for c in causes] == ["deploy"]
    return is_right and slowest <= 2 and delays[0] <= 0.05 and error <= 0.02


def size(folder):
    """Every model is busy all the time, so each row has a full sample and wide sketches."""
    rng, now_ns = random.Random(0), time.time_ns()
    store = SqliteHistory(folder, 1 << 40)
    busy = stage("model", lambda request: 0.01, fails=lambda request: rng.random() < 0.002)
    busy.instances = 2
    # A period's row differs from another's only in its numbers, so one of each length will do.
    lengths_ns = [10 * SECOND_NS, *(resolution.period_ns for resolution in RESOLUTIONS)]
    sizes = [RESOLUTIONS[0].sample_sizes, *(resolution.sample_sizes for resolution in RESOLUTIONS)]
    ages_ns = [0, *(resolution.age_ns for resolution in RESOLUTIONS), DAYS * 86_400 * SECOND_NS]
    for level, period_ns in enumerate(lengths_ns):
        secs = period_ns // SECOND_NS
        records = simulate(rng, traffic(rng, 0, secs, 20), busy)
        summary = merge_summaries(summarize(records, secs), *sizes[level])
        # A row stays until the longer period that will take it is over.
        oldest_ns = ages_ns[level + 1] + [*lengths_ns[1:], 0][level]
        for model in range(MODELS):
            summary.series = replace(summary.series, model=f"model-{model}")
            rows = []
            for age_ns in range(ages_ns[level], oldest_ns, period_ns):
                summary.first_ns, summary.last_ns = now_ns - age_ns - period_ns, now_ns - age_ns
                rows.append(summary_row(summary, RowLevel(level)))
            store.write(rows)
    held = (folder / FILE_NAME).stat().st_size
    count = len(store.read(RowFilter(with_samples=False)))
    print(f"{DAYS} days of {MODELS} busy models: {count:,} rows, {held / 2**20:.0f} MiB")
    # The store keeps an eighth of its cap free for its journal.
    return held <= (256 << 20) * 7 // 8


def cost(_):
    """Each round starts new servers, because one can stay a few percent slower than its twin."""
    flags = only_model(HTTP_SMALL.model)
    bare, ratios = {"PYTHONPATH": str(HERE / "peers/no_history")}, []
    for _ in range(COST_ROUNDS):
        with (
            serving(flags=flags) as default,
            serving(flags=[*flags, "--profile-after-ms=0"], env=bare) as without,
        ):
            ours, theirs = measure_interleaved(HTTP_SMALL, (default, without), COST_SECS)
            ratios.append(ours[1] / theirs[1])
    added, error = statistics.mean(ratios) - 1, statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"The mean of {len(ratios)} rounds has a standard error of {error:.1%}")
    print(f"History and stack sampling add {added:+.1%} to http-small's CPU")
    return added <= 0.03


def main():
    parts = {part.__name__: part for part in (answers, size, cost)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    missed = []
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            missed += [] if parts[name](Path(folder)) else [name]
    print(f"missed: {', '.join(missed)}" if missed else "all at target")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
