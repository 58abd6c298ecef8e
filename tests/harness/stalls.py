"""Measures what some work costs the server's other clients, in CPU time and in memory."""

import http.client
import json
import multiprocessing
import threading
import time
from contextlib import closing, suppress

import psutil

from .launch import HOST
from .repository import scale
from .util import TIMEOUT

# The most CPU time that the gateway may spend while one small request waits.
MAX_STALL_SECS = 0.25
# A server must have this model for `worst_stall` to call.
BYSTANDER = scale("bystander", 2)
SMALL_BODY = json.dumps(
    {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [1]}]}
).encode()


def worst_stall(server, work, body=SMALL_BODY, headers=None):
    """Run `work()` while another process keeps calling BYSTANDER.

    Returns the most CPU seconds that the gateway used during one of those calls. Unlike wall time,
    that hardly depends on how busy the machine is.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = (server.process.pid, server.ports["http"], body, headers or {}, theirs)
    prober = context.Process(target=_probe, args=arguments, daemon=True)
    prober.start()
    theirs.close()
    try:
        assert ours.poll(TIMEOUT) and ours.recv() == "started"
        work()
        ours.send("stop")
        assert ours.poll(TIMEOUT), "the bystander's request was never answered"
        return ours.recv()
    finally:
        prober.kill()
        prober.join()
        ours.close()


def _probe(pid, port, body, headers, pipe):
    gateway = psutil.Process(pid)

    def call():
        before = sum(gateway.cpu_times()[:2])
        connection.request("POST", f"/v2/models/{BYSTANDER.name}/infer", body, headers)
        response = connection.getresponse()
        text = response.read()
        assert response.status == 200, text
        return sum(gateway.cpu_times()[:2]) - before

    with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        call()
        pipe.send("started")
        worst = 0
        while not pipe.poll(0.005):
            worst = max(worst, call())
        pipe.send(worst)


def peak_growth(server, work):
    """Run `work()`, and return by how many bytes the server's memory rose at its highest.

    It counts the gateway and all its children, but not what a new child needs just to start.
    """
    gateway = psutil.Process(server.process.pid)
    is_over = threading.Event()

    def sizes():
        found = {}
        for process in (gateway, *gateway.children()):
            with suppress(psutil.Error):
                found[process.pid] = process.memory_info().rss
        return found

    def watch():
        while not is_over.is_set():
            samples.append(sizes())
            time.sleep(0.005)

    before = sizes()
    samples = [before]
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        is_over.set()
        watcher.join()
    baseline = sizes() | before
    return max(
        sum(max(0, size - baseline.get(pid, 0)) for pid, size in sample.items())
        for sample in samples
    )
