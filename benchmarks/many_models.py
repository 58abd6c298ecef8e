"""What small Python models cost beside Triton: memory for each, CPU to start, and CPU when idle."""

import argparse
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
from loads import HERE, HTTP_SMALL, TRITON, process_seconds, processes, serving

from harness import Model, inp, out

TENSORS = inp("X", "FP32", [-1, -1]) + out("Y", "FP32", [-1, -1])
MAX_MIB_EACH, MAX_START_RATIO, MAX_IDLE_PERCENT = 10, 0.33, 1
# After its last request, a server stores traces and gives memory back for a few seconds.
SETTLING_SECS = 5


@dataclass
class Cost:
    start_cpu_secs: float
    pss_mib: float
    idle_percent: float


def live_cpu_secs(server):
    """Read each process's CPU clock, since /proc rounds to 10 ms and an idle worker uses less."""
    total = 0
    for process in processes(server):
        with suppress(OSError):  # The process has ended.
            total += process_seconds(process.pid)
    return total


def ended_cpu_secs(server):
    """Return the CPU time of the server's processes that have ended, such as inspectors."""
    total = 0
    for process in processes(server):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[2:4])
    return total


def measure(command, flags, count, idle_secs=0):
    """Start `count` models and call each once, so that memory is that of a model in use."""
    models = [Model(f"m{n}", HERE / "models/echo/1/model.py", TENSORS) for n in range(count)]
    with serving(command, models=None, written=models, flags=flags) as server:
        start_cpu_secs = live_cpu_secs(server) + ended_cpu_secs(server)
        for model in models:
            replace(HTTP_SMALL, model=model.name).check(server)
        idle_percent = 0
        if idle_secs:
            time.sleep(SETTLING_SECS)
            before, began = live_cpu_secs(server), time.monotonic()
            time.sleep(idle_secs)
            idle_percent = 100 * (live_cpu_secs(server) - before) / (time.monotonic() - began)
        pss = sum(process.memory_full_info().pss for process in processes(server))
    return Cost(start_cpu_secs, pss / 2**20, idle_percent)


def summarize(command, flags, idle_secs):
    """Return the MiB for each further model, the CPU to start 100, and the idle CPU with 50."""
    half, full = measure(command, flags, 50, idle_secs), measure(command, flags, 100)
    return (full.pss_mib - half.pss_mib) / 50, full.start_cpu_secs, half.idle_percent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idle-secs", type=float, default=20)
    parser.add_argument("--worker-start-method", default="fork", choices=["fork", "spawn"])
    arguments = parser.parse_args()
    flags = [f"--worker-start-method={arguments.worker_start_method}"]
    measure(None, flags, 1)  # This caches the bytecode.
    mib, start_secs, idle = summarize(None, flags, arguments.idle_secs)
    their_mib, their_start_secs, their_idle = summarize(TRITON, [], arguments.idle_secs)
    ratio = start_secs / their_start_secs
    rows = (
        ("PSS for each further model, MiB", mib, their_mib, MAX_MIB_EACH),
        ("CPU to start 100 models, s", start_secs, their_start_secs, None),
        ("  over Triton's", ratio, 1, MAX_START_RATIO),
        ("Idle CPU with 50 models, % of a core", idle, their_idle, MAX_IDLE_PERCENT),
    )
    print(f"{'':38}{'clearspan':>10}{'Triton':>8}  at most")
    for what, ours, theirs, target in rows:
        verdict = "" if target is None else f"{target:9g}{'  MISSED' * (ours > target)}"
        print(f"{what:38}{ours:10.2f}{theirs:8.2f}{verdict}")
    return int(any(target is not None and ours > target for _, ours, _, target in rows))


if __name__ == "__main__":
    sys.exit(main())
