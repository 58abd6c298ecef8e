"""Race SERVER_CMD (clearspan, recording everything) against PEER_CMD (Triton, tracing off).

The models do next to nothing, so the race measures the server. Quote the ratio: absolute rates
swing by a third between runs.
"""

import argparse
import re
import sys

from loads import (
    HTTP_BATCHED,
    HTTP_LARGE,
    HTTP_LARGE_JSON,
    HTTP_SMALL,
    TRITON,
    Workload,
    in_turns,
    serving,
    timing_options,
)

# A target is for our rate over Triton's, or for Triton's CPU over ours. So more is better in both.
RATE, CPU = "rate", "CPU"
TARGETS = {
    HTTP_SMALL: (RATE, 2.0),
    Workload("http-ensemble", "json", "chain", added=3): (RATE, 2.0),
    HTTP_BATCHED: (RATE, 1.3),
    Workload("http-one-client", "json", "echo", clients=1): (RATE, 1.1),
    Workload("grpc-small", "grpc", "echo"): (RATE, 2.0),
    Workload("grpc-small-traced", "grpc", "echo", is_traced=True): (CPU, 1.5),
    HTTP_LARGE: (RATE, 2.0),
    HTTP_LARGE_JSON: (CPU, 2.5),
    Workload("grpc-stream", "stream", "tokens", clients=8, responses=64): (RATE, 1.5),
    Workload("grpc-stream-ensemble", "stream", "chat", clients=8, added=3, responses=64): (
        RATE,
        1.5,
    ),
}
# The gateway remembers the heads that it has read. These have no target, and show the cost of one
# that it takes apart for its traceparent, and of one that it must parse every time.
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
OTHER_HEADS = (
    Workload("http-small-traced", "json", "echo", headers=(("traceparent", TRACEPARENT),)),
    Workload("http-small-parsed", "json", "echo", counts_in="x-request-id"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run workloads whose name matches this regex")
    arguments = timing_options(parser, rounds=11, seconds=2)
    chosen = [work for work in (*TARGETS, *OTHER_HEADS) if re.search(arguments.only, work.name)]
    short = []
    with serving() as ours, serving(TRITON) as peer:
        print("`rate` is ours over the peer's, and `CPU` is the peer's over ours.")
        columns = ("ours/s", "peer/s", "ours µs", "peer µs", RATE, CPU)
        print(f"{'workload':22}" + "".join(f"{column:>9}" for column in columns) + "  target")
        for work in chosen:
            a, b = in_turns([(work, ours), (work, peer)], arguments)
            ratios = {RATE: a.rate_ratio, CPU: 1 / a.cpu_ratio}
            row = f"{work.name:22}"
            row += "".join(f"{value:9.0f}" for value in (a.rate, b.rate, a.micros, b.micros))
            row += "".join(f"{ratio:9.2f}" for ratio in ratios.values())
            if work in TARGETS:
                kind, target = TARGETS[work]
                row += f"  {kind} {target}"
                if ratios[kind] < target:
                    row += ", missed"
                    short.append(f"{work.name} {kind} {ratios[kind]:.2f}")
            print(row, flush=True)
    count = sum(work in TARGETS for work in chosen)
    print(f"{count - len(short)}/{count} at target", *short, sep="; ")
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
