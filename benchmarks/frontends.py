"""Measure how much of the gateway's CPU --frontends takes out of the scheduler.

The scheduler has one core however many the machine has, so its CPU for each request sets the most
that a server can do. That limit is computed here. The rates are measured, and show a gain only on
a machine with cores to spare.
"""

import argparse
import statistics
import sys
from contextlib import suppress

import psutil
from loads import (
    HTTP_LARGE,
    HTTP_LARGE_JSON,
    HTTP_SMALL,
    Workload,
    cpu_seconds,
    measure,
    serving,
    timing_options,
)

TARGETS = {
    HTTP_SMALL: 0.6,
    HTTP_LARGE: 0.25,
    Workload("grpc-small", "grpc", "echo"): None,
    Workload("grpc-stream", "stream", "tokens", clients=8, responses=64): None,
    # This comes last, since the exit of its idle helpers would hide their CPU from a later row.
    HTTP_LARGE_JSON: 0.05,
}


def first_process_seconds(server):
    """The CPU of the server's first process, and of the helpers that convert large JSON for it."""
    first = psutil.Process(server.process.pid)
    total = sum(first.cpu_times()[:2])
    for child in first.children():
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[-1:] == ["clearspan.frontends.offload.helper_main"]:
                total += sum(child.cpu_times()[:2])
    return total


def one_round(work, server, seconds):
    """The rate, and the CPU microseconds for each response: of the first process, and of all."""
    first_before, all_before = first_process_seconds(server), cpu_seconds(server)
    rate, micros = measure(work, server, seconds)
    share = (first_process_seconds(server) - first_before) / (cpu_seconds(server) - all_before)
    return rate, share * micros, micros


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frontends", type=int, default=2)
    parser.add_argument("--only", default="", help="run workloads whose name contains this")
    arguments = timing_options(parser, rounds=5, seconds=2)
    missed = False
    columns = ("gateway µs", "sched. µs", "ratio", "limit/s", "all CPU", "rate")
    print("`all CPU` and `rate` are with front ends, over without.")
    print(f"{'workload':17}" + "".join(f"{column:>11}" for column in columns) + "  target")
    with serving() as single, serving(flags=[f"--frontends={arguments.frontends}"]) as split:
        for work, target in TARGETS.items():
            if arguments.only not in work.name:
                continue
            # The first round starts the helpers, and touches the pages of the shared memory.
            _, *rounds = (
                [one_round(work, server, arguments.seconds) for server in (single, split)]
                for _ in range(1 + arguments.rounds)
            )
            gateway, scheduler = (statistics.median(r[i][1] for r in rounds) for i in (0, 1))
            rate, ratio, all_cpu = (
                statistics.median(b[part] / a[part] for a, b in rounds) for part in range(3)
            )
            row = f"{work.name:17}{gateway:11.0f}{scheduler:11.0f}{ratio:11.2f}"
            row += f"{1e6 / scheduler:11.0f}{all_cpu:11.2f}{rate:11.2f}"
            if target is not None:
                row += f"  {target}" + (", missed" if ratio > target else "")
                missed |= ratio > target
            print(row, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
