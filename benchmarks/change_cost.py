"""Measures the CPU that a change adds to a small, a batched and a large HTTP request.

It compares two git revisions, each exported to a folder of its own. Each round starts new servers,
because one can stay a few percent slower than its twin, and they take turns to start first.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from loads import (
    HERE,
    HTTP_BATCHED,
    HTTP_LARGE,
    HTTP_SMALL,
    measure_interleaved,
    only_model,
    serving,
)

SECS = 5
WORKLOADS = (HTTP_SMALL, HTTP_BATCHED, HTTP_LARGE)


def export(revision, folder):
    """Write out a revision's source, and return the environment in which a server runs it."""
    roots = ("gateway", "engines")
    command = ["git", "-C", HERE.parent, "archive", revision, *roots]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": ":".join(str(folder / root) for root in roots)}


def cpu_ratio(work, before, after, *, is_swapped):
    """Return the CPU for a request after, over that before. `is_swapped` starts `after` first."""
    if is_swapped:
        return 1 / cpu_ratio(work, after, before, is_swapped=False)
    flags = only_model(work.model)
    with serving(flags=flags, env=before) as old, serving(flags=flags, env=after) as new:
        (_, old_micros), (_, new_micros) = measure_interleaved(work, (old, new), SECS)
    return new_micros / old_micros


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("before", help="a git revision")
    parser.add_argument("after", nargs="?", default="HEAD", help="by default, HEAD")
    parser.add_argument("--only", default="", help="run the workload whose name holds this")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--at-most", type=float, default=3, metavar="PERCENT")
    arguments = parser.parse_args()
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        before = export(arguments.before, Path(folder, "before"))
        after = export(arguments.after, Path(folder, "after"))
        for work in (work for work in WORKLOADS if arguments.only in work.name):
            ratios = [
                cpu_ratio(work, before, after, is_swapped=n % 2) for n in range(arguments.rounds)
            ]
            added = statistics.geometric_mean(ratios) - 1
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            print(
                f"{work.name}: {added:+.1%} CPU, with a standard error of {error:.1%}", flush=True
            )
            worst = max(worst, added)
    return int(100 * worst > arguments.at_most)


if __name__ == "__main__":
    sys.exit(main())
