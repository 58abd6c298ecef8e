"""Load requests that bring a config or files, and what they leave behind."""

import json
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from harness import NUMBERS, TIMEOUT, ensemble, inp, ints, out, rejected, scale, step, wait_until

ONE = {"IN": ints([1])}

FLAGS = ["--model-control-mode", "explicit", "--load-model", "double", "--strict-readiness=false"]


def wrapper(name, inner, tensors=NUMBERS):
    return ensemble(name, tensors, step(inner, {"IN": "IN"}, {"OUT": "OUT"}))


LABELLED = inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1], 'label_filename: "labels.txt"')
UNSIZED_SAMPLE = """model_warmup {
  name: "unsized" inputs { key: "IN" value { data_type: TYPE_INT32 dims: 1 input_data_file: "w" } }
}"""
MODELS = [
    scale("double", 2),
    scale("triple", 3),
    wrapper("over_triple", "triple"),
    scale("fivefold", 5),
    wrapper("labelled", "fivefold", LABELLED),
    scale("unsized", 1, UNSIZED_SAMPLE),
]


def upload_body(inner):
    """Of an ensemble that has the one step `inner`."""
    only = {"model_name": inner, "model_version": -1}
    only |= {"input_map": {"IN": "IN"}, "output_map": {"OUT": "OUT"}}
    config = {
        "input": [{"name": "IN", "data_type": "TYPE_INT32", "dims": [-1]}],
        "output": [{"name": "OUT", "data_type": "TYPE_INT32", "dims": [-1]}],
        "ensemble_scheduling": {"step": [only]},
    }
    return json.dumps({"parameters": {"config": json.dumps(config), "file:1/.keep": ""}})


def test_new_models_can_be_uploaded_at_the_same_time(server):
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)))
            for _ in range(20)
        ]
        server.process.send_signal(signal.SIGSTOP)  # so that it finds them all at once
        try:
            for number, connection in enumerate(connections):
                path = f"/v2/repository/models/together{number}/load"
                connection.request("POST", path, upload_body("double"))
        finally:
            server.process.send_signal(signal.SIGCONT)

        assert {connection.getresponse().status for connection in connections} == {200}


def test_an_upload_that_would_close_a_cycle_is_refused(server, http_client):
    def upload(name, inner):
        return server.http.post(f"/v2/repository/models/{name}/load", content=upload_body(inner))

    assert upload("inner", "double").is_success and upload("outer", "inner").is_success

    assert "`inner` -> `outer` -> `inner`" in upload("inner", "outer").text
    assert http_client.infer("outer", ONE).lists() == {"OUT": [2]}


def test_a_config_override_ends_when_its_model_is_unloaded(http_client):
    http_client.raw.load_model("triple")
    config = http_client.raw.get_model_config("triple")
    config["parameters"]["factor"]["string_value"] = "30"
    http_client.raw.load_model("triple", config=json.dumps(config))
    http_client.raw.load_model("over_triple")
    assert http_client.infer("over_triple", ONE).lists() == {"OUT": [30]}

    http_client.raw.unload_model("triple")
    http_client.raw.load_model("over_triple")

    assert http_client.infer("over_triple", ONE).lists() == {"OUT": [3]}


def test_an_ensemble_that_has_lost_its_labels_does_not_fail_its_steps_load(server, http_client):
    labels = server.repository / "labelled/labels.txt"
    labels.write_text("only\n")
    http_client.raw.load_model("labelled")
    labels.unlink()
    http_client.raw.unload_model("fivefold")

    http_client.raw.load_model("fivefold")

    assert http_client.infer("fivefold", ONE).lists() == {"OUT": [5]}
    with rejected(503, naming="labels.txt"):
        http_client.infer("labelled", ONE)
    wait_until(lambda: not server.debug("running")["requests"], "no load is left running")


def test_a_warm_up_sample_with_no_batch_size_is_skipped_as_in_triton(http_client):
    http_client.raw.load_model("unsized")

    assert http_client.infer("unsized", ONE).lists() == {"OUT": [1]}
