"""The ONNX Runtime engine, through both of the ways in which it runs a session."""

import numpy as np
import pytest

from harness import TIMEOUT, Server, floats, grpc_request
from harness.saved_models import dense_graph, graph, onnx_model

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for this Python")

IDENTITY = "(bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [onnx_model("dense", dense_graph(), ""), onnx_model("bf16", graph(IDENTITY), "")]
    with Server(tmp_path_factory.mktemp("onnx"), models) as server:
        yield server


def test_the_answer_is_the_librarys_own(client):
    x = floats([[1, 2, 3], [4, 5, 6]])
    (expected,) = onnxruntime.InferenceSession(dense_graph().SerializeToString()).run(
        None, {"x": x}
    )
    np.testing.assert_allclose(client.infer("dense", {"x": x})["y"], expected, rtol=1e-5)


def test_bf16_passes_through_a_binding(server):
    bits = np.array([[0x3F80], [0xC020]], np.uint16)
    request = grpc_request("bf16", {"x": bits})
    request.inputs[0].datatype = "BF16"
    assert server.stub.ModelInfer(request, TIMEOUT).raw_output_contents == [bits.tobytes()]
