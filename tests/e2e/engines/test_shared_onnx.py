"""Instances of an ONNX model that are threads of one worker: their answers, failures and ends."""

import ctypes
import os
import signal
from dataclasses import replace

import numpy as np
import onnxruntime
import psutil
import pytest

from harness import LENIENT, TIMEOUT, Server, grpc_request, inp, out, param, rejected, wait_until
from harness.saved_models import SavedModel, dense_graph, graph, onnx_model

THREE = "instance_group { kind: KIND_CPU count: 3 }\n"
DENSE = dense_graph()
# It counts to `n`, which takes about a second for each million.
COUNTING = graph("""(int64[1] n) => (int64[1] y) {
    zero = Constant<value = int64[1] {0}>()
    trips = Squeeze(n)
    y = Loop(trips, , zero) <body = step (int64 i, bool go, int64[1] x) => (bool on, int64[1] z) {
        one = Constant<value = int64[1] {1}>()
        on = Identity(go)
        z = Add(x, one)
    }>
}""")
COUNTS = THREE + inp("n", "INT64", [1]) + out("y", "INT64", [1])
FOR_EVER = 1 << 60
WARM_UP = """model_warmup { name: "w" batch_size: 1
    inputs { key: "n" value { data_type: TYPE_INT64 dims: [1] zero_data: true } } }"""
DOUBLING = graph("(float[1] x) => (float[1] y) { y = Add(x, x) }")
FLOATS = inp("x", "FP32", [1]) + out("y", "FP32", [1])
# This names one CPU for each thread of the pool, and counts the CPUs from 1.
PINNED = param("session.intra_op_thread_affinities", min(os.sched_getaffinity(0)) + 1)
LOAD_AT_START = [
    onnx_model("dense", DENSE, THREE + param("intra_op_thread_count", 2)),
    onnx_model("apart", DENSE, THREE + param("CLEARSPAN_SHARE_WEIGHTS", "false")),
    onnx_model("pinned", DENSE, THREE + param("intra_op_thread_count", 2) + PINNED),
    onnx_model("flushes", DOUBLING, THREE + FLOATS + param("session.set_denormal_as_zero", 1)),
]
NUMBERED = ("crashes", "killed", "idle", "hangs", "unloads", "loses_file")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    counting = onnx_model("", COUNTING, COUNTS + WARM_UP)
    models = [
        *LOAD_AT_START,
        *(replace(counting, name=name) for name in NUMBERED),
        onnx_model("unsure", DENSE, THREE + param("CLEARSPAN_SHARE_WEIGHTS", "maybe")),
        SavedModel("damaged", COUNTS, lambda folder: (folder / "model.onnx").write_text("no")),
    ]
    flags = [*LENIENT, "--abandon-secs=0.2", "--model-control-mode=explicit"]
    flags += [f"--load-model={model.name}" for model in LOAD_AT_START]
    with Server(tmp_path_factory.mktemp("shared"), models, flags) as server:
        yield server
        assert server.findings("internal_error") == []


@pytest.fixture
def load(server):
    """Loads a model for one test, so that an endless request does not outlast it."""
    names = []

    def load(name):
        names.append(name)
        return server.http.post(f"/v2/repository/models/{name}/load")

    yield load
    for name in names:
        server.http.post(f"/v2/repository/models/{name}/unload")


def workers(server, model):
    (entry,) = [each for each in server.debug("models")["models"] if each["model"] == model]
    return entry["workers"]


def pids(server, model):
    return {worker["pid"] for worker in workers(server, model)}


def start_counting(server, model, n):
    """Send a request, and return its future and its instance once that has begun it."""

    def busy():
        return {each["instance"]: each for each in workers(server, model) if each["running"]}

    before = busy()
    future = server.stub.ModelInfer.future(grpc_request(model, {"n": np.array([n])}), TIMEOUT)
    (name,) = wait_until(lambda: busy().keys() - before.keys(), "an instance has begun it")
    return future, busy()[name]


def wait_for_restart(server, model, old_pid):
    wait_until(lambda: not pids(server, model) & {old_pid, None}, "all instances have restarted")
    assert len(pids(server, model)) == 1


def test_instances_share_a_process_and_keep_their_names_and_answers(server, grpc_client):
    session = onnxruntime.InferenceSession(DENSE.SerializeToString())
    inputs = [np.full((4, 3), n / 30, np.float32) for n in range(30)]

    replies = [
        grpc_client.submit("dense", {"x": x}, request_id=f"r{n}") for n, x in enumerate(inputs)
    ]

    for x, reply in zip(inputs, replies, strict=True):
        np.testing.assert_allclose(reply.result()["y"], session.run(None, {"x": x})[0], atol=1e-6)
    spans = [span for n in range(30) for span in server.trace(f"r{n}")["spans"]]
    named = {span["attributes"].get("clearspan.model.instance") for span in spans} - {None}
    assert named == {worker["instance"] for worker in workers(server, "dense")}
    assert len({worker["thread_id"] for worker in workers(server, "dense")}) == len(named) == 3
    assert len(pids(server, "dense")) == 1
    assert server.findings(model="dense") == []


def test_a_model_may_keep_its_instances_apart(server):
    assert len(pids(server, "apart")) == 3


def test_a_pool_whose_threads_are_pinned_keeps_the_size_that_the_config_gives(server):
    assert len(pids(server, "pinned")) == 1
    assert server.findings(model="pinned") == []


def test_every_instance_treats_denormals_as_the_config_asks(grpc_client):
    # The instance that has been idle longest takes each request, so all three take one.
    answers = [grpc_client.infer("flushes", {"x": np.float32([1e-40])}).lists() for _ in range(3)]

    assert answers == [{"y": [0]}] * 3


def test_a_crash_fails_only_the_request_that_caused_it(server, load):
    load("crashes")
    guilty, instance = start_counting(server, "crashes", FOR_EVER)
    innocent, _ = start_counting(server, "crashes", 1_000_000)

    assert ctypes.CDLL(None).tgkill(instance["pid"], instance["thread_id"], signal.SIGSEGV) == 0

    assert "SIGSEGV" in guilty.exception().details()
    assert np.frombuffer(innocent.result().raw_output_contents[0], np.int64) == [1_000_000]
    wait_for_restart(server, "crashes", instance["pid"])
    (finding,) = server.findings("worker_crashed", "crashes")
    assert (finding["context"]["instance"], finding["count"]) == (instance["instance"], 1)


def test_when_no_instance_is_to_blame_all_begun_requests_fail(server, load, grpc_client):
    load("killed")
    (first, instance), (second, _) = (start_counting(server, "killed", FOR_EVER) for _ in range(2))

    os.kill(instance["pid"], signal.SIGKILL)

    assert all("SIGKILL" in future.exception().details() for future in (first, second))
    assert grpc_client.infer("killed", {"n": np.array([5])}).lists() == {"y": [5]}
    wait_for_restart(server, "killed", instance["pid"])


def test_the_death_of_an_idle_worker_is_reported_once(server, load):
    load("idle")
    (pid,) = pids(server, "idle")

    os.kill(pid, signal.SIGKILL)

    wait_for_restart(server, "idle", pid)
    assert [finding["count"] for finding in server.findings(model="idle")] == [1]
    assert server.metric("clearspan_worker_restarts_total", model="idle") == 1


def test_a_hung_instance_is_replaced_and_its_neighbours_request_runs_again(server, load):
    load("hangs")
    abandoned, instance = start_counting(server, "hangs", FOR_EVER)
    patient, _ = start_counting(server, "hangs", FOR_EVER)

    abandoned.cancel()

    wait_for_restart(server, "hangs", instance["pid"])
    wait_until(lambda: sum(w["running"] for w in workers(server, "hangs")) == 1, "it runs again")
    assert not patient.done()
    (finding,) = server.findings("worker_hung", "hangs")
    assert finding["context"]["instance"] == instance["instance"]
    assert server.findings("worker_crashed", "hangs") == []


def test_an_unload_ends_the_process_even_if_one_instance_is_stuck(server, load):
    load("unloads")
    stuck, instance = start_counting(server, "unloads", FOR_EVER)
    stuck.cancel()

    server.http.post("/v2/repository/models/unloads/unload")

    wait_until(lambda: not psutil.pid_exists(instance["pid"]), "the process has ended")
    assert server.findings("worker_crashed", "unloads") == []


def test_a_restart_that_fails_names_its_cause_and_is_tried_again(server, load, grpc_client):
    load("loses_file")
    (pid,) = pids(server, "loses_file")
    file = server.repository / "loses_file/1/model.onnx"
    saved = file.read_bytes()
    file.write_text("no")

    os.kill(pid, signal.SIGKILL)

    wait_until(lambda: server.findings("load_failed", "loses_file"), "the restart has failed")
    with rejected("UNAVAILABLE", naming="ONNX Runtime raised"):
        grpc_client.infer("loses_file", {"n": np.array([1])})
    file.write_bytes(saved)
    wait_for_restart(server, "loses_file", pid)
    assert grpc_client.infer("loses_file", {"n": np.array([5])}).lists() == {"y": [5]}


@pytest.mark.parametrize(
    ("model", "words"), [("damaged", "ONNX Runtime raised"), ("unsure", "is `maybe`")]
)
def test_a_failed_load_names_its_cause_and_leaves_nothing_behind(server, load, model, words):
    gateway = psutil.Process(server.process.pid)
    before = set(gateway.children(recursive=True))

    assert words in load(model).json()["error"]
    assert set(gateway.children(recursive=True)) <= before
