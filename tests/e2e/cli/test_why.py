"""`clearspan why`."""

import re
import time

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException

from e2e.cli.shelf import (
    BATCHER,
    TALKER,
    TOKENIZER,
    ask_waiter,
    embed,
    place_of,
    run,
    run_json,
    send,
    send_batch,
    speak,
)
from harness import TIMEOUT, Client, Server, grpc_request, ints, strings, wait_until
from harness.redis_process import RedisProcess
from harness.remotes import model_spans, remote
from harness.server import CHANNEL_OPTIONS


@pytest.fixture(scope="module")
def usual_batches(server):
    for _ in range(10):
        send_batch(server, 4, 4, 4)


def test_a_failure_gets_its_cause_its_line_the_evidence_and_a_next_step(server):
    id = embed(server, "fail now")

    page = run(server, "why", id)

    assert "error[execute_raised]: model `tokenizer` raised ValueError: fail now" in page
    assert place_of(TOKENIZER, "raise ValueError") in page
    assert "| raise ValueError(text)" in page
    assert "embed > tokenizer" in page
    assert re.search(r'File "repository/tokenizer/1/model.py", line \d+, in tokenize\n', page)
    assert "tokenizing fail now" in page, "what the model printed"
    assert f"clearspan trace {id[:8]} --url http://{server.address['http']}\n" in page


def test_the_evidence_is_the_producers_and_not_the_consumers(server):
    verdict = run_json(server, "why", embed(server, "wrong type"))

    assert (verdict["verdict"], verdict["cause"]["code"]) == ("failed", "dtype_mismatch")
    assert verdict["step"]["call_path"] == ["embed", "tokenizer"]


def test_with_no_id_it_takes_the_latest_failure(server):
    embed(server, "fail first")
    latest = embed(server, "fail second")
    embed(server, "what a great day")

    assert run_json(server, "why")["span_id"] == latest


def test_a_dead_task_is_shown_with_the_line_that_made_it(server):
    page = run(server, "why", speak(server, -2))

    assert f"task `talk` failed, made at repository/{place_of(TALKER, 'create_task')}" in page


def test_a_request_that_succeeded_with_a_warning_is_explained_too(server):
    page = run(server, "why", embed(server, "a " * 13))

    assert "succeeded with a warning" in page
    assert "warning[nan_output]" in page


def test_a_request_id_that_names_several_gives_the_failed_one(server):
    failed = embed(server, "fail", id="order/17 ?#%")
    embed(server, "what a great day", id="order/17 ?#%")

    page = run(server, "why", "order/17 ?#%")

    assert failed in page
    assert "also names 1 other request" in page


def test_a_request_that_ran_out_of_time_shows_its_deadline_and_where_the_time_went(server):
    with Client(server, "grpc") as client, pytest.raises(InferenceServerException):
        client.infer("embed", {"TEXT": strings([[b"a " * 512]])}, client_timeout=1.2)
    (trace,) = wait_until(lambda: server.debug("traces", status="cancelled")["traces"], "it ends")
    embed(server, "the instance is free")

    page = run(server, "why", trace["span_id"])

    assert "was cancelled" in page
    assert re.search(r"deadline [\d.]+ m?s", page)
    assert "went on executing `encoder`" in page


def test_a_slow_request_is_set_against_the_usual_times(server):
    id = embed(server, "a " * 500)

    verdict, page = run_json(server, "why", id), run(server, "why", id)

    assert verdict["verdict"] == "slow"
    part = verdict["bottleneck"]
    assert (part["model"], part["stage"]) == ("encoder", "execute")
    assert part["ns"] >= 1.5e9 > part["usual_ns"] >= 12e6
    assert sum(part["ns"] for part in verdict["critical_path"]) == verdict["duration_ns"]
    assert "went on executing `encoder`" in page
    assert "yours [1,500], usually [1,4]" in page


def test_the_quickest_request_is_not_called_slow(server):
    ids = [embed(server, "what a great day") for _ in range(5)]
    quickest = min(ids, key=lambda id: server.trace(id)["duration_ns"])

    assert run_json(server, "why", quickest)["verdict"] == "ok"


def test_it_names_the_batch_mate_that_made_it_slow(server, usual_batches):
    mine, largest, _ = send_batch(server, 4, 415, 5)

    page = run(server, "why", mine)

    assert f"{largest[:8]} was far larger" in page
    assert "yours [1,4], largest [1,415]" in page
    assert "was the largest: `IDS`: yours [1,415], next [1,5]" in run(server, "why", largest)


def test_it_names_the_batch_mate_that_broke_it(server, usual_batches):
    mine, odd, _ = send_batch(server, 4, 600, 5)

    page = run(server, "why", mine)

    assert f"the likely cause, is {odd[:8]}: `IDS`: yours [1,4], theirs [1,600]" in page
    assert "this request is the odd one out" in run(server, "why", odd)


def test_no_batch_mate_is_blamed_when_none_stands_out(server, usual_batches):
    mine, *others = send_batch(server, 600, 601, 602)

    batch = run_json(server, "why", mine)["step"]["batch"]

    assert batch["suspect"] is None
    assert {mate["span_id"] for mate in batch["mates"]} == set(others)


def test_a_wait_for_a_batch_is_told_from_a_wait_for_an_instance(server, usual_batches):
    (alone,) = send_batch(server, 4)

    page = run(server, "why", alone)

    assert "went on waiting for a batch of `batcher` to fill" in page
    assert "max_queue_delay_microseconds" in page


def test_a_slow_reader_is_told_from_a_slow_model(server):
    options = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]  # or the client would buffer it all
    with grpc.insecure_channel(server.address["grpc"], options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        order = grpc_request("hose", {"COUNT": ints([120])})  # just within the stream's buffer
        responses = stub.ModelStreamInfer(iter([order]), TIMEOUT)
        (request,) = wait_until(lambda: paused(server), "the model waits for its reader")
        time.sleep(2)
        assert sum(1 for _ in responses) == 120

    verdict = run_json(server, "why", request["span_id"])

    (part,) = (part for part in verdict["critical_path"] if part["stage"] == "slow_reader")
    assert part["ns"] > 1.5e9


def paused(server):
    requests = server.debug("running")["requests"]
    return [r for r in requests if any(step["state"] == "paused" for step in r["steps"])]


def test_it_names_the_request_that_held_the_instance(server, gate, background):
    holder = background(ask_waiter, server, **gate.parameters)
    gate.wait_for("entered")
    background(ask_waiter, server)
    server.wait_queued("waiter", 1)
    newest = wait_until(lambda: server.debug("traces", status="running")["traces"], "it runs")[0]
    time.sleep(1)

    while_running = run_json(server, "why", newest["span_id"])
    gate.open()
    wait_until(lambda: server.trace(newest["span_id"])["status"] == "ok", "it has ended")
    page = run(server, "why", newest["span_id"])

    assert while_running["verdict"] == "running"
    assert while_running["bottleneck"]["stage"] == "busy_instance"
    assert while_running["step"]["ahead"][0]["span_id"] == holder.result()
    assert f"request {holder.result()[:8]} held the instance" in page


def test_a_remote_step_is_explained_from_its_own_process(tmp_path):
    def whole(id):
        wait_until(lambda: len(model_spans(gateway.trace(id))) == 2, "both parts are stored")
        return id

    with (
        RedisProcess(tmp_path) as redis,
        Server(tmp_path / "node", [BATCHER], flags := ["--redis-url", redis.url]) as node,
        Server(tmp_path / "gateway", [remote("batcher", [node])], flags) as gateway,
    ):
        wait_until(lambda: gateway.model_ready("batcher"), "the gateway has found the node")
        for _ in range(3):
            send_batch(gateway, 4, 4, 4)
        slow = whole(send_batch(gateway, 4, 415, 4)[0])
        failed = whole(send_batch(gateway, 4, 600, 4)[0])

        verdict = run_json(gateway, "why", slow)
        assert verdict["usual"]["requests"] == 9, "the node's own records do not count again"
        assert verdict["step"]["batch"]["suspect"]["inputs"][0]["shape"] == [1, 415]
        page = run(gateway, "why", failed)
        assert page.count("error[") == 1
        assert "| raise IndexError" in page
        assert f"batcher > batcher (at {node.address['grpc']})" in page
        assert "└ remote request " in run(gateway, "trace", failed)


def test_with_no_shared_store_it_points_to_the_remote_servers_trace(server, tmp_path):
    with Server(tmp_path, [remote("tokenizer", [server])]) as gateway:
        wait_until(lambda: gateway.model_ready("tokenizer"), "the gateway has found the server")
        page = run(gateway, "why", send(gateway, "tokenizer", {"TEXT": strings([[b"fail"]])}))

    (id,) = re.findall(r"clearspan why (\w+) --url ITS_HTTP_ADDRESS", page)
    assert "| raise ValueError" in run(server, "why", id)
