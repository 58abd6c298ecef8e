"""What `clearspan findings`, the log and the counters say about failed requests."""

import pytest

from harness import DECOUPLED, NUMBERS, Model, ints, json_tensor, probe, wait_until

MODELS = [probe("probe"), Model("repeat", "repeat.py", NUMBERS + DECOUPLED)]


def unknown_input(server, name):
    body = {"inputs": [json_tensor(name, ints([1]))]}
    return server.http.post("/v2/models/probe/infer", json=body)


def unknown_option(server, name):
    chat = {"model": "probe", "messages": [{"role": "user", "content": "hi"}], name: {"a": "b"}}
    return server.http.post("/v1/chat/completions", json=chat)


def unknown_model(server, name):
    return server.http.post(f"/v2/models/{name}/infer", json={"inputs": []})


@pytest.mark.parametrize(
    ("send", "common", "rare"),
    [
        (unknown_input, "PIXELS", "TOKENS"),
        (unknown_option, "web_search_options", "prediction"),
        (unknown_model, "resnet50", "resnet18"),
    ],
)
def test_unlike_faults_are_counted_and_logged_apart(server, send, common, rare):
    replies = [send(server, name) for name in (common, common, common, rare)]

    def logged(name):
        return [event for event in server.log_events() if f"`{name}`" in event.get("message", "")]

    for name, count, first in [(common, 3, replies[0]), (rare, 1, replies[3])]:
        assert [f["count"] for f in server.findings() if f"`{name}`" in f["message"]] == [count]
        (line,) = wait_until(lambda name=name: logged(name), "the finding is logged")
        assert line["trace_id"] == first.headers["x-trace-id"]
        assert line["span_id"] == first.headers["x-span-id"]


def test_an_error_in_mid_stream_counts_as_a_failure(server, stream):
    stream.send("repeat", {"IN": ints([1, 2, 3])}, {"fail_at": 1, "carry_on": True})

    assert [bool(message.error) for message in stream.finish()] == [False, True, False]
    wait_until(
        lambda: server.metric("nv_inference_request_failure", model="repeat") == 1, "it is counted"
    )
    assert server.metric("nv_inference_request_success", model="repeat") == 0


def test_a_long_error_on_a_stream_is_cut_like_that_of_a_unary_call(stream):
    stream.send("probe", {"IN": ints([1])}, {"raise": "x" * 3000})

    error = stream.read().error
    assert len(error) <= 1024 and "xxx..." in error and "(clearspan why " in error
