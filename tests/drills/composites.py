"""A worker dies in the middle of an ensemble, a call between models, or a sequence."""

import json
from concurrent.futures import Future

from .rig import Abort, Drill, Rig
from .wire import HEADER_LENGTH, PROTOCOLS, Outcome, floats, tally, text

ENSEMBLE = """
platform: "ensemble"
input { name: "IN" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
ensemble_scheduling {
  step {
    model_name: "FIRST" model_version: -1
    input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "between" }
  }
  step {
    model_name: "faulty" model_version: -1
    input_map { key: "IN" value: "between" } output_map { key: "OUT" value: "OUT" }
  }
}
"""


def install_ensemble(rig: Rig, name: str, first: str) -> None:
    folder = rig.root / "models" / name
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(ENSEMBLE.replace("FIRST", first))


def echo(rig: Rig, protocol: str, model: str, order: str) -> Outcome:
    return rig.client.infer(protocol, model, text(order), text(order))


def check_blame(rig: Rig, label: str, future: Future[Outcome], culprit: str) -> None:
    outcome = future.result()
    rig.check(outcome.kind == "error" and f"`{culprit}`" in outcome.detail, f"{label}: {outcome}")


def mid_ensemble(rig: Rig) -> None:
    """Each of two steps is killed in turn: first under a unary request, then under a stream."""
    rig.install("faulty")
    rig.install("front", "faulty")
    rig.install("streamer")
    install_ensemble(rig, "pair", "front")
    install_ensemble(rig, "pipeline", "streamer")
    rig.start()
    for protocol, victim in zip(PROTOCOLS, ("front", "faulty"), strict=True):
        before = len(rig.notes(victim, "running"))
        order = "sleep 60" if victim == "front" else "sleep 3"
        running = rig.later(echo, rig, protocol, "pair", order)
        rig.kill_worker(rig.await_note(victim, "running", before + 1))
        check_blame(rig, f"{victim} killed", running, victim)
        rig.recovers(lambda: echo(rig, "grpc", "pair", "echo"))
    for protocol in PROTOCOLS:
        stream = rig.stream(protocol, 1200, model="pipeline")
        if (outcome := stream.read(until=3)).kind != "open":
            raise Abort(f"{protocol} stream did not start: {outcome}")
        rig.kill_worker(rig.await_note("streamer", "running"))
        check_blame(rig, f"{protocol} stream", rig.later(stream.read), "streamer")
        rig.recovers(lambda: rig.stream("grpc", 3, model="pipeline").read())
    # An idle step's death need cost no response, but it must not lose or repeat one in silence.
    stream = rig.stream("grpc", 60, model="pipeline")
    stream.read(until=3)
    rig.kill_worker(rig.await_note("faulty", "running"))
    outcome = stream.read()
    rig.check(outcome.settled, f"later step killed: {outcome.kind} at {stream.seen}")
    rig.recovers(lambda: rig.stream("http", 3, model="pipeline").read())
    rig.expect_finding("worker_crashed")


def mid_bls(rig: Rig) -> None:
    """First the callee dies, and then the caller, whose call must not go on without it."""
    for model in ("relay", "faulty", "streamer"):
        rig.install(model)
    rig.start()
    running = rig.later(echo, rig, "http", "relay", "faulty sleep 60")
    pid = rig.await_note("faulty", "running")
    waiting = [rig.later(echo, rig, protocol, "relay", "faulty echo") for protocol in PROTOCOLS]
    rig.kill_worker(pid)
    check_blame(rig, "callee killed", running, "faulty")
    queued = [future.result() for future in waiting]
    rig.check(all(o.settled for o in queued), f"queued: {tally(queued)}")
    rig.recovers(lambda: echo(rig, "grpc", "relay", "faulty echo"))

    running = rig.later(echo, rig, "grpc", "relay", "streamer 1200 8 0.05")
    rig.await_note("streamer", "sent", 3)
    rig.kill_worker(rig.await_note("relay", "started"))
    check_blame(rig, "caller killed", running, "relay")
    rig.await_note("streamer", "cancelled")
    rig.recovers(lambda: echo(rig, "http", "relay", "streamer 3 8 0"))
    rig.expect_finding("worker_crashed")


def count(rig: Rig, sequence: int, value: int, total: int, start: bool = False) -> Outcome:
    entry = {"name": "IN", "datatype": "FP32", "shape": [1, 1], "data": [value]}
    parameters = {"sequence_id": sequence, "sequence_start": start, "binary_data_output": True}
    body = json.dumps({"inputs": [entry], "parameters": parameters}).encode()
    outcome = rig.client.http("/v2/models/counter/infer", body, {HEADER_LENGTH: str(len(body))})
    return Outcome("wrong") if outcome.right and outcome.tensor != floats([[total]]) else outcome


def mid_sequence(rig: Rig) -> None:
    """Two instances hold a sequence each. The state that dies must never be used as if it lived."""
    rig.install("counter")
    rig.start()
    opened = [count(rig, sequence, 5, 5, start=True) for sequence in (1, 2)]
    if not all(o.right for o in opened):
        raise Abort(f"the sequences did not start: {tally(opened)}")
    running = rig.later(count, rig, 1, -1, 4)
    pid = rig.await_note("counter", "stuck")
    behind = rig.later(count, rig, 1, 1, 5)
    rig.kill_worker(pid)
    check_blame(rig, "in flight", running, "counter")
    rig.require(behind.result().kind == "error", f"queued behind it: {behind.result()}")
    outcome = count(rig, 2, 1, 6)
    rig.check(outcome.right, f"the other instance's sequence: {outcome}")
    # Sequence 2 has the only other slot, so this one needs the new worker.
    if rig.recovers(lambda: count(rig, 3, 7, 7, start=True)):
        outcome = count(rig, 1, 1, 6)
        rig.check(outcome.kind == "error", f"the lost sequence: {outcome}")
        rig.require(count(rig, 3, 1, 8).right, "the new sequence lost its state")
    rig.expect_finding("worker_crashed")


DRILLS: dict[str, Drill] = {
    "worker_killed_mid_ensemble": mid_ensemble,
    "worker_killed_mid_bls": mid_bls,
    "worker_killed_mid_sequence": mid_sequence,
}
