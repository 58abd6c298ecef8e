"""Time from start to ready, and idle memory, with one small model: at most 2 s and 200 MiB."""

import statistics
import sys
import time

from loads import HERE, TRITON, processes, serving

from harness import Model

CONFIG = (HERE / "models/echo/config.pbtxt").read_text()
ECHO = Model("echo", HERE / "models/echo/1/model.py", CONFIG, verbatim=True)


def start_once(command):
    started = time.monotonic()
    with serving(command, models=None, written=[ECHO]) as server:
        secs = time.monotonic() - started
        time.sleep(2)
        memory = [process.memory_full_info() for process in processes(server)]
    return secs, sum(each.rss for each in memory) / 2**20, sum(each.pss for each in memory) / 2**20


def main():
    medians = {}
    for name, command in (("clearspan", None), ("Triton", TRITON)):
        starts = [start_once(command) for _ in range(5)]
        secs, rss, pss = medians[name] = [
            statistics.median(each) for each in zip(*starts, strict=True)
        ]
        print(
            f"{name:10} ready in {secs:.2f} s; all processes: RSS {rss:.0f} MiB, PSS {pss:.0f} MiB"
        )
    return int(medians["clearspan"][0] > 2 or medians["clearspan"][1] > 200)


if __name__ == "__main__":
    sys.exit(main())
