"""Small models that are slow on purpose, traffic for them, and the server's diagnosis of it."""

import json
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness import ensemble, inp, json_tensor, out, python_model, step

EXPLICIT = ["--model-control-mode=explicit", "--load-model=*"]
TENANTS = ["--client-header=X-Tenant"]
VECTORS = inp("X", "FP32", [-1]) + out("Y", "FP32", [-1])
SOURCE = """
import os
import time


class TritonPythonModel:
    calls = 0

    def initialize(self, args):
        self.instance = args["model_instance_name"]

    def execute(self, requests):
        self.calls += 1
        xs = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        x = xs[0]
{work}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]) for x in xs]
"""


def model(name, work, config="", instances=1):
    """A model that runs `work` once for each batch, with its first input as `x`."""
    group = f"instance_group {{ count: {instances} kind: KIND_CPU }}\n"
    source = SOURCE.format(work=textwrap.indent(work, " " * 8))
    return python_model(name, VECTORS + group + config, source)


def sleeper(name, secs, config="", instances=1):
    return model(name, f"time.sleep({secs})", config, instances)


def chain(name, *models):
    tensors = ["X", *(f"after_{each}" for each in models[:-1]), "Y"]
    links = zip(models, tensors, tensors[1:], strict=False)
    return ensemble(name, VECTORS, *(step(each, {"X": a}, {"Y": b}) for each, a, b in links))


def deploy(server, new, version=1):
    """Write a model's code as this version, with its config, and load it."""
    if version != 1:
        new.versions, new.files = (version,), {f"{version}/model.py": new.files["1/model.py"]}
    new.write(server.repository)
    server.http.post(f"/v2/repository/models/{new.name}/load", json={}).raise_for_status()


def send(server, name, count, *, at_once=1, shape=lambda n: [8], client=lambda n: "", ok=True):
    """Send requests, each with the shape and client for its number, and return the replies."""

    def one(number):
        body = {"inputs": [json_tensor("X", np.ones(shape(number), np.float32))]}
        headers = {"X-Tenant": client(number)} if client(number) else {}
        return server.http.post(f"/v2/models/{name}/infer", json=body, headers=headers)

    with ThreadPoolExecutor(at_once) as pool:
        replies = list(pool.map(one, range(count)))
    assert not ok or all(reply.is_success for reply in replies)
    return replies


def stats(server, by="model", name=""):
    return {group["key"]: group for group in server.debug("stats", model=name, by=by)["groups"]}


def first_cause(server, name, kind, *patterns):
    """Check the kind and the words of the largest cause, and that its examples can be opened."""
    diagnosis = json.loads(server.cli("why", "--model", name, "--json").stdout)
    assert diagnosis["verdict"] == "problem", diagnosis
    cause = diagnosis["causes"][0]
    assert cause["kind"] == kind, diagnosis["causes"]
    for pattern in patterns:
        assert re.search(pattern, f"{cause['message']} {cause['hint']}"), cause
    assert all(server.trace(id) for id in cause["example_ids"])
    return cause
