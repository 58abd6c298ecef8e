"""Something that requests share runs out: a sender's thread or loop, descriptors, the disk."""

import resource
import socket
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from harness.launch import HOST

from .rig import MIB, RECOVERY, Abort, Drill, Rig, wait_for
from .traffic import STALL_LIMIT_MIB
from .wire import PROTOCOLS, Client, floats, tally
from .workers import faulty_recovers

DESCRIPTORS = 256
# A mount that only the server sees, and that goes when it does.
PRIVATE_MOUNT = ("unshare", "--user", "--map-root-user", "--mount")


def stalled_among_healthy(rig: Rig, sharing: str) -> None:
    """A 768 MiB stream is left unread on each protocol in turn, while eight others are read."""
    total = 3072
    rig.install("streamer", "sharing", sharing=sharing)
    rig.start()
    for protocol in PROTOCOLS:
        stalled = rig.stream(protocol, total, padding=MIB // 4, deadline=120)
        if (outcome := stalled.read(until=1)).kind != "open":
            raise Abort(f"stream did not start: {outcome}")
        outcomes, sent, before = [], 0, -1
        while sent != before:  # until the model has finished with it, or has given it up
            healthy = [rig.later(rig.stream(p, 100).read) for p in PROTOCOLS * 4]
            outcomes += [future.result() for future in healthy]
            sent, before = len(rig.notes("streamer", f"sent{total}")), sent
        rig.check(all(o.right for o in outcomes), f"beside {protocol}: {tally(outcomes)}")
        rig.check_memory(STALL_LIMIT_MIB)
        outcome = stalled.read()
        rig.check(outcome.settled, f"stalled: {outcome.kind} at {stalled.seen}")
        if outcome.kind == "error":
            rig.expect_finding("reader_too_slow")
        stalled.close()


def flood(stack: ExitStack, port: int) -> None:
    for _ in range(DESCRIPTORS + 100):
        stack.enter_context(socket.create_connection((HOST, port), timeout=10))


def serves_newcomer(rig: Rig, protocol: str) -> bool:
    with closing(Client(*rig.ports[:2])) as newcomer:
        return newcomer.add(protocol, "bystander").right


def out_of_descriptors(rig: Rig) -> None:
    """Silent connections take every descriptor, first over HTTP and then over gRPC as well."""
    rig.command = ["prlimit", f"--nofile={DESCRIPTORS}", *rig.command]
    rig.install("faulty")
    rig.start()
    rig.bystander.close()  # it makes a new connection for each request
    request, answer = floats([1]), floats([2])
    with closing(rig.client.connect()) as keep, ExitStack() as floods:

        def check_connected_clients(when: str) -> None:
            outcomes = [
                rig.client.infer(protocol, "bystander", request, answer, keep=keep)
                for protocol in PROTOCOLS * 20
            ]
            rig.check(all(o.right for o in outcomes), f"{when}: {tally(outcomes)}")

        check_connected_clients("before")
        flood(floods, rig.ports[0])
        outcome = rig.client.add("http", "bystander")
        rig.check(outcome.code == "503" and "descriptors" in outcome.detail, f"newcomer: {outcome}")
        rig.require(rig.client.http("/v2/health/live").right, "not live while crowded")
        check_connected_clients("crowded")
        rig.kill_worker(rig.await_note("faulty", "started"))
        faulty_recovers(rig)

        flood(floods, rig.ports[1])
        check_connected_clients("both crowded")
        # No flood can take the last ones, so the limit comes down to below what is in use.
        resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, (3, DESCRIPTORS))
        flood(floods, rig.ports[0])
        rig.kill_worker(rig.await_note("faulty", "started", 2))
        time.sleep(2)
        outcome = rig.client.command("grpc", "echo")
        rig.check(outcome.settled, f"with none left: {outcome}")
        check_connected_clients("exhausted")
        resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    faulty_recovers(rig)
    for protocol in PROTOCOLS:
        took = wait_for(partial(serves_newcomer, rig, protocol), RECOVERY, 0.5)
        rig.require(took is not None, f"no new {protocol} connection is served afterwards")
    rig.expect_finding("too_many_connections")


def full_disk(rig: Rig) -> None:
    """The traces, captures, log and temporary files share a small disk, which something fills."""
    disk = rig.root / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=4m drill disk && TMPDIR="$PWD/disk" exec "$@"'
    rig.command = [*PRIVATE_MOUNT, "sh", "-c", mount, "sh", *rig.command]
    rig.install("adder")
    rig.install("faulty")
    rig.start("--state-dir=disk/state", "--log-file=disk/log", "--capture=all")
    filler = Path(f"/proc/{rig.process.pid}/cwd/disk/filler")

    def fill() -> bool:
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
        return "store_degraded" in rig.findings()

    with rig.traffic(lambda protocol, n: rig.client.add(protocol, "adder", n)) as outcomes:
        rig.require(wait_for(fill, RECOVERY) is not None, "no finding about the full disk")
        outcome = rig.client.command("http", "flood", deadline=60)
        rig.check(outcome.right, f"a model that prints: {outcome}")
        outcome = rig.client.command("http", "exit 0")
        rig.require(outcome.kind == "error", f"a crash: {outcome}")
        span_id = outcome.detail.removesuffix(")")[-16:]
        rig.require(rig.client.http(f"/debug/traces/{span_id}").right, "the crash has no trace")
        faulty_recovers(rig)
        filler.unlink()
        rig.expect_finding("store_recovered")
    rig.check(outcomes and all(o.right for o in outcomes), f"throughout: {tally(outcomes)}")
    rig.require("internal_error" not in rig.findings(), "the server reported a bug of its own")


DRILLS: dict[str, Drill] = {
    "stalled_among_async": partial(stalled_among_healthy, sharing="loop"),
    "stalled_among_shared_thread": partial(stalled_among_healthy, sharing="thread"),
    "out_of_descriptors": out_of_descriptors,
    "full_disk": full_disk,
}
