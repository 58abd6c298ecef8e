"""Race SERVER_CMD (clearspan, recording everything) against PEER_CMD (Triton, tracing off).

The models do next to nothing, so the race measures the server. Quote the ratio: absolute rates
swing by a third between runs.
"""

import argparse
import re
import sys

from loads import HTTP_LARGE, HTTP_SMALL, TRITON, Workload, in_turns, serving, timing_options

TARGETS = {  # our rate over Triton's
    HTTP_SMALL: 2.0,
    Workload("http-one-client", "json", "echo", clients=1): 1.0,
    Workload("http-batched", "json", "batched", clients=64): 1.2,
    Workload("http-ensemble", "json", "chain", added=3): 2.0,
    HTTP_LARGE: 1.2,
    Workload("grpc-small", "grpc", "echo"): 0.8,
    Workload("grpc-small-traced", "grpc", "echo", is_traced=True): 0.8,
    Workload("grpc-stream", "stream", "tokens", clients=8, responses=64): 1.5,
    Workload("grpc-stream-ensemble", "stream", "chat", clients=8, added=3, responses=64): 1.5,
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
    arguments = timing_options(parser, rounds=7)
    chosen = [work for work in (*TARGETS, *OTHER_HEADS) if re.search(arguments.only, work.name)]
    short = []
    with serving() as ours, serving(TRITON) as peer:
        columns = ("ours/s", "peer/s", "ours µs", "peer µs", "rate", "target", "CPU")
        print(f"{'workload':22}" + "".join(f"{column:>9}" for column in columns))
        for work in chosen:
            a, b = in_turns([(work, ours), (work, peer)], arguments)
            figures = "".join(f"{value:9.0f}" for value in (a.rate, b.rate, a.micros, b.micros))
            target = TARGETS.get(work, "")
            print(
                f"{work.name:22}{figures}{a.rate_ratio:9.2f}{target:9}{a.cpu_ratio:9.2f}",
                flush=True,
            )
            if target and a.rate_ratio < target:
                short.append(f"{work.name} {a.rate_ratio:.2f}")
    count = sum(work in TARGETS for work in chosen)
    print(f"{count - len(short)}/{count} at target", *short, sep="; ")
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
