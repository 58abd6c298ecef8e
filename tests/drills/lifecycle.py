"""Stopping the server, and changing its models while it serves."""

import json
import time
from contextlib import closing, suppress
from functools import partial

import psutil

from harness.launch import LENIENT

from .rig import Abort, Drill, Rig, descendants, wait_for
from .wire import PROTOCOLS, Outcome, floats, tally

EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")


def sigterm(rig: Rig, group: bool) -> None:
    """Eight requests and two streams are under way. Service managers signal every process."""
    rig.install("slow", "adder", delay=0.6)
    rig.install("streamer")
    rig.start("--exit-timeout-secs=20")
    rig.expect_exit()
    streams = [rig.stream(protocol, 100) for protocol in PROTOCOLS]
    if any(stream.read(until=1).kind != "open" for stream in streams):
        raise Abort("a stream did not start")
    ends = [rig.later(stream.read) for stream in streams]
    futures = [rig.later(rig.client.add, PROTOCOLS[n % 2], "slow", n) for n in range(8)]
    rig.await_note("slow", "batch", 3)
    start = time.monotonic()
    if group:
        for process in descendants():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    else:
        rig.process.terminate()
    time.sleep(1)
    rig.require(not rig.client.http("/v2/health/ready", deadline=3).right, "ready while stopping")
    late = [rig.later(rig.client.add, protocol, "bystander") for protocol in PROTOCOLS]
    for label, pending in (("requests", futures), ("streams", ends)):
        outcomes = [future.result() for future in pending]
        rig.check(all(o.right for o in outcomes), f"{label}: {tally(outcomes)}")
    outcomes = [future.result() for future in late]  # not accepted, so they may be turned away
    rig.require(
        all(o.kind not in ("timeout", "wrong") for o in outcomes), f"late: {tally(outcomes)}"
    )
    for stream in streams:  # idle connections have a drill of their own
        stream.close()
    rig.client.close()
    check_exit(rig, start, within=20)


def sigterm_idle_clients(rig: Rig) -> None:
    """Nothing is under way, but a load balancer keeps its connections open."""
    rig.start("--exit-timeout-secs=20")
    rig.expect_exit()
    with closing(rig.client.connect()) as keep:
        rig.client.http("/v2/health/live", keep=keep)
        start = time.monotonic()
        rig.process.terminate()
        check_exit(rig, start, within=10)


def check_exit(rig: Rig, start: float, within: float) -> None:
    if wait_for(lambda: rig.process.poll() is not None, 30 - (time.monotonic() - start)) is None:
        rig.faults.append("still running 30 s later")
        return
    code, took = rig.process.returncode, time.monotonic() - start
    rig.check(code == 0 and took < within, f"exit {code} after {took:.1f} s")
    rig.check_leftovers()


def server_killed(rig: Rig) -> None:
    """One worker is idle, one streams, and one is in a long call that holds the GIL."""
    rig.install("faulty")
    rig.install("streamer")
    rig.start()
    rig.stream("grpc", 1200).read(until=1)
    rig.later(rig.client.command, "http", "hold_gil 60")
    rig.await_note("streamer", "running")
    rig.await_note("faulty", "running")
    rig.expect_exit()
    rig.process.kill()
    rig.process.wait()
    rig.check_leftovers()


def reload_under_traffic(rig: Rig) -> None:
    rig.install("adder", offset=1, delay=0.02)
    rig.start(*EXPLICIT)
    current = [1]  # offsets that may answer a request sent now

    def send(protocol: str, n: int) -> Outcome:
        accepted = [floats([n + offset]) for offset in range(current[0], 5)]
        return rig.client.infer(protocol, "adder", floats([n]), *accepted)

    with rig.traffic(send) as outcomes:
        for offset in (2, 3, 4):
            time.sleep(1.1)
            rig.install("adder", offset=offset, delay=0.02)
            outcome = rig.client.control("adder", "load")
            rig.require(outcome.right, f"reload: {outcome}")
            current[0] = offset
        time.sleep(0.5)
    rig.check(outcomes and all(o.right for o in outcomes), f"over 3 reloads: {tally(outcomes)}")
    check_retired(rig, keep=1)


def check_retired(rig: Rig, keep: int) -> None:
    def workers() -> int:
        pids = set(rig.notes("adder", "started")) - {rig.process.pid}
        return sum(process.pid in pids for process in descendants())

    wait_for(lambda: workers() <= keep, 10, 0.25)
    rig.check(workers() <= keep, f"{max(workers() - keep, 0)} old workers left")


def unload_under_traffic(rig: Rig) -> None:
    rig.install("adder", delay=0.1)
    rig.start(*EXPLICIT)
    with rig.traffic(lambda protocol, n: rig.client.add(protocol, "adder", n)) as outcomes:
        rig.await_note("adder", "batch", 8)
        outcome = rig.client.control("adder", "unload")
        rig.require(outcome.right, f"unload: {outcome}")
        check_retired(rig, keep=0)
        rig.require(not rig.client.ready("adder"), "ready after unload")
        outcome = rig.client.add("http", "adder")
        rig.require(outcome.kind == "error", f"request after unload: {outcome}")
        outcome = rig.client.control("adder", "load")
        rig.require(outcome.right, f"load: {outcome}")
        outcome = rig.client.add("http", "adder")
        rig.require(outcome.right, f"request after load: {outcome}")
    rig.check(all(o.settled for o in outcomes), tally(outcomes))


def install_broken(rig: Rig, name: str, how: str) -> None:
    folder = rig.install(name, "adder", offset=100, start=how)
    if how == "syntax":
        (folder / "1/model.py").write_text("def broken(:\n")
    elif how == "config":
        (folder / "config.pbtxt").write_text('backend: "python"\ninput [ { name:\n')


BREAKAGES = ("syntax", "raise", "exit", "config")


def reload_broken(rig: Rig) -> None:
    rig.install("adder")
    rig.start(*EXPLICIT)
    with rig.traffic(lambda protocol, n: rig.client.add(protocol, "adder", n), 2) as outcomes:
        for how in BREAKAGES:
            time.sleep(1.1)
            install_broken(rig, "adder", how)
            outcome = rig.client.control("adder", "load")
            rig.require(outcome.kind == "error", f"load ({how}): {outcome}")
            rig.require(rig.client.ready("adder"), f"not ready after {how}")
            if not outcome.settled:
                break
        time.sleep(0.5)
    rig.check(outcomes and all(o.right for o in outcomes), f"old version: {tally(outcomes)}")
    if outcome.settled:
        rig.install("adder", offset=5)
        rig.client.control("adder", "load")
        outcome = rig.client.add("http", "adder", offset=5)
        rig.check(outcome.right, f"after the fix: {outcome}")


def broken_among_good(rig: Rig) -> None:
    names = tuple(f"broken_{how}" for how in BREAKAGES)
    for name, how in zip(names, BREAKAGES, strict=True):
        install_broken(rig, name, how)
    rig.start(*LENIENT, broken=names)
    for name in names:
        outcome = rig.client.add("http", name)
        rig.require(outcome.kind == "error", f"{name}: {outcome}")
        rig.require(not rig.client.ready(name), f"{name} reported ready")
    for probe in ("live", "ready"):
        rig.require(rig.client.http(f"/v2/health/{probe}").right, f"server not {probe}")
    index = rig.client.http("/v2/repository/index", b"{}")
    entries = json.loads(index.detail) if index.right else []
    explained = {entry["name"] for entry in entries if entry.get("reason")} & set(names)
    rig.figures.append(f"index gives a reason for {len(explained)} of {len(names)} broken")


DRILLS: dict[str, Drill] = {
    "stop_sigterm": partial(sigterm, group=False),
    "stop_sigterm_group": partial(sigterm, group=True),
    "stop_sigterm_idle_clients": sigterm_idle_clients,
    "stop_sigkill": server_killed,
    "reload_under_traffic": reload_under_traffic,
    "unload_under_traffic": unload_under_traffic,
    "reload_broken": reload_broken,
    "broken_among_good": broken_among_good,
}
