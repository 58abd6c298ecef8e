"""A request loads its model, over every protocol, with and without front-end processes."""

import gzip
import json
import shutil
import signal

import numpy as np
import pytest

from harness import (
    NUMBERS,
    TIMEOUT,
    Client,
    Model,
    Server,
    Stream,
    ensemble,
    ints,
    json_tensor,
    param,
    python_model,
    rejected,
    step,
    wait_until,
)
from harness.openai_models import whole_request_model

from .models import (
    ON_DEMAND,
    caller,
    doubler,
    hold,
    load_count,
    loaded,
    post,
    relay,
    said,
    wait_open,
)

BROKEN = """
    class TritonPythonModel:
        def initialize(self, args):
            with open("loads-" + args["model_name"], "a") as file:
                file.write("x")
            raise RuntimeError("no weights")

        def execute(self, requests):
            pass
"""
WARM_UP = """
model_warmup { name: "w" batch_size: 1 inputs {
  key: "IN" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }
"""
PLAIN = ("http", "grpc", "shared", "gzip", "large", "generate", "patient", "versioned", "unused")
CALLED = ("first", "second", "callee", "slow_callee", "warm_callee", "described", "warmed")


def pipeline(name, first, second):
    steps = step(first, {"IN": "IN"}, {"OUT": "x"}), step(second, {"IN": "x"}, {"OUT": "OUT"})
    return ensemble(name, NUMBERS, *steps)


def loading(server):
    return {r["model"] for r in server.debug("running")["requests"] if r["kind"] == "load"}


@pytest.fixture(scope="module", params=[0, 2], ids=["one process", "front ends"])
def server(request, tmp_path_factory):
    chat = whole_request_model("chat")
    chat.config += param("CLEARSPAN_OPENAI_NAMES", "friendly")
    models = [
        *map(doubler, PLAIN + CALLED),
        *(python_model(name, NUMBERS, BROKEN) for name in ("broken", "mended", "broken_step")),
        Model("total", "accumulate.py", NUMBERS + "sequence_batching {}"),
        pipeline("inner", "first", "second"),
        pipeline("outer", "inner", "first"),
        pipeline("over_broken", "broken_step", "broken_step"),
        caller("caller", "callee"),
        caller("slow_caller", "slow_callee"),
        caller("warm_caller", "warm_callee", WARM_UP),
        caller("self_caller", "self_caller", WARM_UP),
        caller("lost_caller", "nothing"),
        *(relay(f"{name}_middle", f"{name}_end") for name in ("warming", "starting")),
        *map(doubler, ("warming_end", "starting_end", "changing")),
        relay("warming", "warming_middle", config=WARM_UP),
        relay("starting", "starting_middle", "initialize"),
        relay("circling", "calls_back", config=WARM_UP),
        relay("late_caller", "router", config=WARM_UP),
        relay("router", "routed"),
        *map(doubler, ("routed", "deleted")),
        pipeline("over_deleted", "deleted", "deleted"),
        relay("calls_back", "circling"),
        pipeline("growing", "first", "first"),
        pipeline("over_changing", "changing", "changing"),
        chat,
    ]
    flags = [*ON_DEMAND, f"--frontends={request.param}", "--model-load-thread-count=1"]
    with Server(tmp_path_factory.mktemp("on_demand"), models, flags) as server:
        yield server
        assert server.findings("internal_error") == []
        assert server.http.get("/v2/health/ready").status_code == 200


def test_the_server_is_ready_with_nothing_loaded_and_probes_load_nothing(server):
    assert not server.model_ready("unused")
    assert "loads when a request" in server.http.get("/v2/models/unused/stats").json()["hint"]

    assert {"name": "unused"} in server.http.post("/v2/repository/index").json()
    assert load_count(server, "unused") == 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_first_request_loads_its_model(server, protocol):
    with Client(server, protocol) as client:
        for _ in range(2):
            assert client.infer(protocol, {"IN": ints([1, 2])}).lists() == {"OUT": [2, 4]}

    assert load_count(server, protocol) == 1
    assert server.model_ready(protocol)


def test_concurrent_first_requests_share_one_load(server):
    gate = hold(server, "load", "shared")
    with Client(server, "http") as http, Client(server, "grpc") as grpc:
        answers = [
            each.submit("shared", {"IN": ints([n])}) for n, each in enumerate([http, grpc] * 4)
        ]
    wait_open(server, "shared", 8)
    gate.unlink()

    assert [a.result(TIMEOUT).lists()["OUT"] for a in answers] == [[2 * n] for n in range(8)]
    assert load_count(server, "shared") == 1


def test_bodies_that_are_decoded_off_the_loop_survive_the_wait(server):
    values = np.arange(1 << 20, dtype=np.int32)
    body = gzip.compress(json.dumps({"inputs": [json_tensor("IN", values[:50_000])]}).encode())
    headers = {"Content-Encoding": "gzip"}

    answer = server.http.post("/v2/models/gzip/infer", content=body, headers=headers).json()
    with Client(server, "http") as client:
        large = client.infer("large", {"IN": values})

    assert answer["outputs"][0]["data"] == (2 * values[:50_000]).tolist()
    assert np.array_equal(large["OUT"], 2 * values)


def test_generate_loads_its_model(server):
    assert server.http.post("/v2/models/generate/generate", json={"IN": [4]}).json()["OUT"] == 8


def test_a_language_model_is_listed_before_it_loads(server):
    assert "chat" in [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    assert server.http.get("/v1/models/chat").json()["id"] == "chat"
    assert "chat" not in loaded(server)

    body = {"model": "friendly", "type": "text/plain", "pieces": ["hello"]}
    assert server.http.post("/v1/chat/completions", json=body).text == "hello"


def test_a_sequence_on_a_stream_stays_in_order(server):
    with Stream(server) as stream:
        for n in range(1, 21):
            flags = {"sequence_id": 7, "sequence_start": n == 1, "sequence_end": n == 20}
            stream.send("total", {"IN": ints([n])}, flags)
        totals = [message.outputs["OUT"] for message in stream.finish()]

    assert totals == [[n * (n + 1) // 2] for n in range(1, 21)]


def test_metadata_and_config_load_a_model(server):
    with Client(server, "grpc") as client:
        assert client.json("get_model_config", "described")["config"]["name"] == "described"
    assert server.http.post("/v2/repository/models/described/unload").status_code == 200

    assert server.http.get("/v2/models/described").json()["inputs"][0]["name"] == "IN"
    assert load_count(server, "described") == 2


def test_an_ensemble_brings_its_steps_even_after_one_is_unloaded(server):
    assert post(server, "outer").json()["outputs"][0]["data"] == [8]
    assert {"outer", "inner", "first", "second"} <= loaded(server)
    server.http.post("/v2/repository/models/second/unload")

    assert post(server, "outer").json()["outputs"][0]["data"] == [8]
    assert (load_count(server, "first"), load_count(server, "second")) == (1, 2)


def test_a_call_from_a_model_loads_its_callee(server):
    with Client(server, "grpc") as client:
        assert client.infer("caller", {"IN": ints([3])}).report == {"OUT": [6]}
        assert (
            "no model `nothing`" in client.infer("lost_caller", {"IN": ints([3])}).report["error"]
        )


def test_a_cancelled_caller_does_not_wait_for_its_callee(server):
    gate = hold(server, "load", "slow_callee")
    with Stream(server) as stream:
        stream.send("slow_caller", {"IN": ints([1])})
        wait_until(lambda: load_count(server, "slow_callee"), "the callee has begun to load")
    wait_open(server, "slow_caller", 0)
    gate.unlink()

    with Client(server, "http") as client:
        assert client.infer("slow_caller", {"IN": ints([3])}).report == {"OUT": [6]}
    assert server.statistics("slow_callee")["inference_count"] == 1


def test_calls_during_a_warm_up_do_not_deadlock(server):
    """Only one model may load at a time here, and a model cannot wait for its own load."""
    with Client(server, "http") as client:
        assert client.infer("warm_caller", {"IN": ints([3])}).report == {"OUT": [6]}
    assert server.http.get("/v2/models/self_caller").status_code == 200

    error = (server.directory / "error-self_caller").read_text()
    assert "cannot serve until `self_caller` has loaded" in error


@pytest.mark.parametrize("model", ["warming", "starting"])
def test_a_loading_model_reaches_a_cold_one_through_one_that_serves(server, model):
    assert server.http.get(f"/v2/models/{model}_middle").status_code == 200

    assert server.http.get(f"/v2/models/{model}").status_code == 200
    assert said(server, f"{model}_middle") == "ok"


def test_a_loading_model_may_queue_at_one_that_waits_for_a_load_slot(server):
    assert server.http.get("/v2/models/router").status_code == 200
    gate = hold(server, "load", "late_caller")
    with Client(server, "http") as client:
        late = client.submit("late_caller", {"IN": ints([1])})
        wait_until(lambda: load_count(server, "late_caller"), "it has the only slot")
        routed = client.submit("router", {"IN": ints([1])})
    wait_until(lambda: "routed" in loading(server), "the router waits for a load")
    gate.unlink()

    assert routed.result(TIMEOUT).lists() == late.result(TIMEOUT).lists() == {"OUT": [1]}


def test_a_call_that_comes_back_to_a_loading_model_is_refused(server):
    assert server.http.get("/v2/models/circling").status_code == 200

    assert "cannot serve until `circling` has loaded" in said(server, "calls_back")


def test_a_step_whose_folder_was_deleted_is_said_to_be_missing(server):
    shutil.rmtree(server.repository / "deleted")

    assert "which is not in the repository" in post(server, "over_deleted").json()["error"]


def test_the_first_request_finds_a_step_that_was_added(server):
    doubler("added_step").write(server.repository)
    pipeline("growing", "first", "added_step").write(server.repository)

    assert post(server, "growing").json()["outputs"][0]["data"] == [4]


def test_the_first_request_finds_an_added_model_by_its_other_name(server):
    (server.repository / "added_chat").mkdir()
    assert post(server, "nothing").status_code == 404  # This scan meets a half-copied folder.
    chat = whole_request_model("added_chat")
    chat.config += param("CLEARSPAN_OPENAI_NAMES", "newcomer")
    chat.write(server.repository)

    body = {"model": "newcomer", "type": "text/plain", "pieces": ["hello"]}
    assert server.http.post("/v1/chat/completions", json=body).text == "hello"


def test_the_server_stays_ready_when_a_step_no_longer_fits_its_ensemble(server):
    assert post(server, "over_changing").status_code == 200
    config = server.repository / "changing/config.pbtxt"
    config.write_text(config.read_text().replace("TYPE_INT32", "TYPE_FP32"))
    assert server.http.post("/v2/repository/models/changing/load").status_code == 200

    assert not server.model_ready("over_changing")
    assert server.http.get("/v2/health/ready").status_code == 200


def test_a_client_that_gives_up_leaves_the_load_running(server):
    gate = hold(server, "load", "patient")
    with Client(server, "grpc") as client:
        with rejected("DEADLINE_EXCEEDED"):
            client.infer("patient", {"IN": ints([1])}, client_timeout=0.5)
        wait_open(server, "patient", 0)
        gate.unlink()
        assert client.infer("patient", {"IN": ints([1])}).lists() == {"OUT": [2]}

    assert load_count(server, "patient") == 1
    assert server.statistics("patient")["inference_count"] == 1


def test_a_failed_load_is_explained_and_not_repeated_for_each_request(server):
    responses = [post(server, "broken") for _ in range(3)]

    for response in responses:
        assert (response.status_code, response.json()["code"]) == (503, "model_unavailable")
        assert "no weights" in response.json()["error"]
        assert 1 <= int(response.headers["retry-after"]) <= 10
    assert load_count(server, "broken") == 1
    assert server.http.get("/v2/health/ready").status_code == 200


def test_a_model_whose_files_are_mended_is_tried_again_at_once(server):
    assert post(server, "mended").status_code == 503
    assert "no weights" in post(server, "over_broken").json()["error"]
    for name in ("mended", "broken_step"):
        doubler(name).write(server.repository)

    assert post(server, "mended").status_code == 200
    assert post(server, "over_broken").json()["outputs"][0]["data"] == [4]


def test_unknown_names_are_refused_until_their_folder_appears(server):
    refusal = post(server, "later")
    assert (refusal.status_code, refusal.json()["code"]) == (404, "unknown_model")
    doubler("later").write(server.repository)

    assert post(server, "later").status_code == 200


def test_an_unknown_version_is_refused(server):
    with (
        Client(server, "grpc") as client,
        rejected("NOT_FOUND", naming="does not serve version `9`"),
    ):
        client.infer("versioned", {"IN": ints([1])}, model_version="9")


def test_a_load_request_warms_a_model_but_takes_no_config(server):
    path = "/v2/repository/models/warmed/load"
    refusal = server.http.post(path, json={"parameters": {"config": "{}"}})
    assert "would be lost" in refusal.json()["error"]

    assert server.http.post(path).status_code == 200
    assert server.model_ready("warmed")


def test_waiting_requests_count_against_the_byte_budget(tmp_path):
    flags = [*ON_DEMAND, "--max-model-inflight-bytes=8KiB"]
    with Server(tmp_path, [doubler("slow")], flags) as server, Client(server, "grpc") as client:
        gate = hold(server, "load", "slow")
        answers = [client.submit("slow", {"IN": ints([1])}) for _ in range(2)]
        wait_open(server, "slow", 2)

        with rejected("UNAVAILABLE", naming="--max-model-inflight-bytes"):
            client.infer("slow", {"IN": ints([1])})
        gate.unlink()
        assert [answer.result(TIMEOUT).lists() for answer in answers] == [{"OUT": [2]}] * 2


def test_a_shutdown_answers_the_requests_that_wait_for_a_load(tmp_path):
    flags = [*ON_DEMAND, "--exit-timeout-secs=0"]
    with Server(tmp_path, [doubler("stuck")], flags) as server, Client(server, "http") as client:
        hold(server, "load", "stuck")
        answer = client.submit("stuck", {"IN": ints([1])})
        wait_until(lambda: load_count(server, "stuck"), "the load has begun")
        server.process.send_signal(signal.SIGTERM)

        with rejected(503, naming="the server stopped"):
            answer.result(TIMEOUT)
        assert server.process.wait(TIMEOUT) == 0
