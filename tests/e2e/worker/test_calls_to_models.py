"""Calls from model to model that need care: circles, and types that numpy lacks."""

import ml_dtypes
import numpy as np
import pytest

from harness import DECOUPLED, NUMBERS, Model, assert_same, inp, out, python_model

# A request's id lists the models to go through, as "a,b,a". The last one answers.
RELAY = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        target, _, rest = request.request_id().partition(",")
        response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])
        if target:
            await asyncio.sleep(0.01)
            call = pb_utils.InferenceRequest(rest, model_name=target, inputs=request.inputs())
            response = CALL
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
BLOCKING = RELAY.replace("CALL", "call.exec()")
FORWARD = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceRequest(model_name="brain", inputs=requests[0].inputs()).exec()]
"""
BRAIN = inp("IN", "BF16", [2]) + out("OUT", "BF16", [2])
MODELS = [
    python_model("blocking", NUMBERS + DECOUPLED, BLOCKING),
    python_model("also_blocking", NUMBERS + DECOUPLED, BLOCKING),
    python_model("unary", NUMBERS, BLOCKING),
    python_model("awaiting", NUMBERS + DECOUPLED, RELAY.replace("CALL", "await call.async_exec()")),
    Model("brain", "echo.py", BRAIN),
    python_model("forward", BRAIN, FORWARD),
]


def through(server, first, *others):
    body = {"id": ",".join(others), "IN": [1]}
    return server.http.post(f"/v2/models/{first}/generate", json=body).json()


@pytest.mark.parametrize("between", [[], ["unary"], ["also_blocking"]], ids=str)
def test_a_call_that_needs_the_loop_that_it_blocks_fails_at_once(server, between):
    assert through(server, "blocking", *between, "blocking")["code"] == "bls_deadlock"
    assert through(server, "blocking", *between)["OUT"] == 1


def test_a_loop_that_awaits_can_serve_its_own_call(server):
    assert through(server, "awaiting", "awaiting", "blocking", "awaiting")["OUT"] == 1


def test_a_bf16_input_can_be_passed_on(grpc_client):
    values = np.array([1.5, -2], ml_dtypes.bfloat16)

    assert_same(grpc_client.infer("forward", {"IN": values})["OUT"], values)
