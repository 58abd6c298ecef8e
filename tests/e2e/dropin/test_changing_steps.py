"""An ensemble whose steps are unloaded or edited while it serves."""

import shutil

import pytest

from harness import NUMBERS, Client, Server, ensemble, ints, python_model, scale, step, wait_until

WAITS = """
import support

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        if gate := support.parameters(request).get("gate"):
            support.wait_at(gate)
        values = request.inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
"""
ONE = {"IN": ints([1])}


def wrapper(name, inner, output="OUT"):
    return ensemble(name, NUMBERS, step(inner, {"IN": "IN"}, {output: "OUT"}))


POLLING = ["--model-control-mode=poll", "--repository-poll-secs=1"]
FLAGS = ["--model-control-mode=explicit"]
MODELS = [
    python_model("waits", NUMBERS, WAITS),
    scale("double", 2),
    wrapper("inner", "double"),
    ensemble(
        "outer",
        NUMBERS,
        step("waits", {"IN": "IN"}, {"OUT": "waited"}),
        step("inner", {"IN": "waited"}, {"OUT": "OUT"}),
    ),
]


def state_of(server, name):
    index = server.http.post("/v2/repository/index").json()
    return next(entry["state"] for entry in index if entry["name"] == name)


@pytest.mark.parametrize("unloaded", ["outer", "inner", "double"])
def test_an_open_request_keeps_the_steps_that_are_unloaded(server, grpc_client, gate, unloaded):
    grpc_client.raw.load_model("outer")
    answer = grpc_client.submit("outer", ONE, parameters=gate.parameters)
    gate.wait_for("entered")

    grpc_client.raw.unload_model(unloaded, unload_dependents=True)

    assert not server.model_ready("outer") and not server.model_ready("double")
    assert server.http.get("/v2/health/ready").status_code == 200
    gate.open()
    assert answer.result().lists() == {"OUT": [2]}
    wait_until(lambda: state_of(server, "double") == "UNAVAILABLE", "the step has stopped")


def test_an_open_request_ends_though_its_ensemble_and_step_are_reloaded(server, grpc_client, gate):
    grpc_client.raw.load_model("outer")
    answer = grpc_client.submit("outer", ONE, parameters=gate.parameters)
    gate.wait_for("entered")
    folder = server.directory / "repository" / "double"
    shutil.copytree(folder / "1", folder / "2")

    grpc_client.raw.load_model("outer")

    assert server.model_ready("double", "2")
    gate.open()
    assert answer.result().lists() == {"OUT": [2]}


def test_a_step_that_was_removed_leaves_the_server_ready_through_later_polls(tmp_path):
    with Server(tmp_path, [scale("double", 2), wrapper("inner", "double")], POLLING) as server:
        (tmp_path / "repository" / "double").rename(tmp_path / "gone")
        wait_until(lambda: not server.model_ready("inner"), "the ensemble is down")
        for name in ("other", "last"):  # by the second, the first one's poll is over
            scale(name, 3).write(tmp_path / "staged")
            (tmp_path / "staged" / name).rename(tmp_path / "repository" / name)
            wait_until(lambda name=name: server.model_ready(name), "the new model serves")

        assert server.http.get("/v2/health/ready").status_code == 200


def test_polling_tries_an_ensemble_again_once_its_step_has_caught_up(tmp_path):
    def renamed_step(output):
        config = NUMBERS.replace('"OUT"', f'"{output}"')
        return python_model("step", config, WAITS.replace('"OUT"', f'"{output}"'))

    with (
        Server(tmp_path, [renamed_step("OUT"), wrapper("whole", "step")], POLLING) as server,
        Client(server, "http") as client,
    ):
        wrapper("whole", "step", "NEW").write(tmp_path / "repository")
        wait_until(lambda: server.findings(model="whole"), "the ensemble's new config is refused")
        renamed_step("NEW").write(tmp_path / "repository")

        def output_map():
            config = server.http.get("/v2/models/whole/config").json()
            return config.get("ensemble_scheduling", {"step": [{}]})["step"][0].get("output_map")

        wait_until(lambda: output_map() == {"NEW": "OUT"}, "the new config serves")
        assert client.infer("whole", ONE).lists() == {"OUT": [1]}
