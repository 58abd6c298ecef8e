"""Latency of http-small at half of Triton's top rate. Our p99 should be no worse.

Requests leave on a seeded Poisson schedule, whether or not earlier ones have been answered, and
each is timed from the moment at which it was due.
"""

import argparse
import random
import select
import socket
import statistics
import sys
import time
from collections import deque

import numpy as np
from loads import HTTP_SMALL, TRITON, measure, serving, timing_options

CONNECTIONS = 128


def latencies_ms(server, rate, seconds):
    body, _ = HTTP_SMALL.http_request()
    head = f"POST {HTTP_SMALL.path()} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    request = f"{head}\r\n\r\n".encode() + body
    address = ("127.0.0.1", server.ports["http"])
    idle = deque(socket.create_connection(address) for _ in range(CONNECTIONS))
    rng, start = random.Random(1), time.perf_counter() + 0.2
    due = deque(start + np.cumsum([rng.expovariate(rate) for _ in range(int(rate * seconds))]))
    busy, took = {}, []
    while due or busy:
        while due and idle and due[0] <= time.perf_counter():
            connection = idle.pop()
            connection.sendall(request)
            busy[connection] = due.popleft()
        wait_secs = max(0, due[0] - time.perf_counter()) if due and idle else 1
        for connection in select.select(list(busy), [], [], wait_secs)[0]:
            data = connection.recv(1 << 16)
            if not data or (data.startswith(b"HTTP/") and not data.startswith(b"HTTP/1.1 200")):
                sys.exit(f"a request failed under load: {data[:200]}")
            if data.endswith(b"}"):
                took.append(time.perf_counter() - busy.pop(connection))
                idle.append(connection)
    for connection in idle:
        connection.close()
    return np.percentile(took, [50, 99]) * 1000


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), rounds=5)
    with serving() as ours, serving(TRITON) as peer:
        HTTP_SMALL.check(ours)
        rate = statistics.median(measure(HTTP_SMALL, peer, 2)[0] for _ in range(3)) / 2
        rounds = [
            [latencies_ms(server, rate, arguments.seconds) for server in (ours, peer)]
            for _ in range(arguments.rounds)
        ]
    print(f"at {rate:.0f} requests/s")
    medians = np.median(rounds, axis=0)
    for name, (p50, p99) in zip(("clearspan", "Triton"), medians, strict=True):
        print(f"{name:10} p50 {p50:6.2f} ms   p99 {p99:6.2f} ms")
    return int(medians[0][1] > medians[1][1])


if __name__ == "__main__":
    sys.exit(main())
