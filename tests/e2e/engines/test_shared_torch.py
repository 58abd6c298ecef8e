"""Instances of a PyTorch model that are threads of one worker."""

import numpy as np
import pytest

from clearspan_engines.torch.modules import ExportedModule, ScriptedModule
from harness import Server, floats, inp, out, param
from harness.saved_models import SavedModel

torch = pytest.importorskip("torch", reason="needs PyTorch; run .ci/install/torch.sh")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TWO = "instance_group { kind: KIND_CPU count: 2 }\n"
TENSORS = inp("x", "FP32", [2]) + out("y", "FP32", [2])
SEQUENCES = """max_batch_size: 1 sequence_batching { state {
    input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [2]
    initial_state { name: "zeros" data_type: TYPE_FP32 dims: [2] zero_data: true } } }
"""


class CountsCalls(torch.nn.Module):
    """Adds the number of calls so far to its input, through two layers with tied weights."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(2))
        self.layers[0].weight = self.layers[1].weight = torch.nn.Parameter(torch.eye(2))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return self.layers[1](self.layers[0](x)) + self.calls


class Sums(torch.nn.Module):
    def forward(self, x, before):
        return x + before, x + before


def script(module):
    return lambda folder: torch.jit.script(module).save(folder / "model.pt")


def export(folder):
    program = torch.export.export(CountsCalls(), (torch.zeros(2),))
    torch.export.save(program, folder / "model.pt2")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shares = param("CLEARSPAN_SHARE_WEIGHTS", "true")
    as_in_triton = param("ENABLE_WEIGHT_SHARING", "true") + param("INTER_OP_THREAD_COUNT", 1)
    models = [
        SavedModel("script", TWO + TENSORS + as_in_triton, script(CountsCalls())),
        SavedModel("export", TWO + TENSORS + shares, export),
        SavedModel("sums", TWO + TENSORS + shares + SEQUENCES, script(Sums())),
    ]
    with Server(tmp_path_factory.mktemp("shared"), models) as server:
        yield server


@pytest.mark.parametrize("model", ["script", "export"])
def test_each_instance_keeps_its_own_state(server, grpc_client, model):
    # The instance that has been idle longest takes each request, so the two take turns.
    counts = [grpc_client.infer(model, {"x": floats([0, 10])}).lists()["y"] for _ in range(4)]

    assert counts == [[1, 11], [1, 11], [2, 12], [2, 12]]
    (entry,) = [each for each in server.debug("models")["models"] if each["model"] == model]
    assert len({worker["pid"] for worker in entry["workers"]}) == 1
    assert server.findings(model=model) == []


def test_sequences_keep_their_implicit_state_apart(grpc_client):
    for step in (1, 2, 3):
        for id in (1, 2):
            flags = {"sequence_start": step == 1, "sequence_end": step == 3}
            x = np.full((1, 2), id, np.float32)
            result = grpc_client.infer("sums", {"x": x}, sequence_id=id, **flags)
            assert result.lists()["y"] == [[id * step] * 2]


def test_an_exported_modules_plain_tensor_is_state_too(tmp_path):
    module = CountsCalls()
    del module.calls
    module.calls = torch.zeros(1)
    torch.export.save(torch.export.export(module, (torch.zeros(2),)), tmp_path / "model.pt2")
    original = ExportedModule(torch, tmp_path / "model.pt2", torch.device("cpu"))
    first, second = original.replicate(), original.replicate()

    counts = [each({"x": torch.zeros(2)})[0].item() for each in (first, first, second)]

    assert counts[0] == counts[1] - 1 == counts[2]


@pytest.mark.parametrize(
    ("kind", "save"), [(ScriptedModule, script(CountsCalls())), (ExportedModule, export)]
)
def test_replicas_have_one_copy_of_the_parameters(tmp_path, kind, save):
    save(tmp_path)
    original = kind(torch, next(tmp_path.iterdir()), torch.device("cpu"))

    modules = [each._module for each in (original, original.replicate(), original.replicate())]

    weights = [{each.data_ptr() for each in module.parameters()} for module in modules]
    assert weights[0] == weights[1] == weights[2] != set()
    assert len({module.calls.data_ptr() for module in modules}) == 3


def test_replicas_share_the_parameters_that_an_attribute_refers_to(tmp_path):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(2, 2)  # It runs from a list of its parameters.

        def forward(self, x):
            return self.lstm(x)[0]

    script(Recurrent())(tmp_path)
    original = ScriptedModule(torch, tmp_path / "model.pt", torch.device("cpu"))
    replica, inputs = original.replicate(), {"x": torch.ones(1, 1, 2)}

    lists = [each._module.lstm._flat_weights for each in (original, replica)]

    assert [each.data_ptr() for each in lists[0]] == [each.data_ptr() for each in lists[1]]
    assert torch.equal(replica(inputs), original(inputs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_replicas_share_the_weights_of_a_quantized_layer(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2))
    script(torch.ao.quantization.quantize_dynamic(layers))(tmp_path)
    original = ScriptedModule(torch, tmp_path / "model.pt", torch.device("cpu"))

    layers = [getattr(each._module, "0") for each in (original, original.replicate())]

    assert len({hash(layer._packed_params._packed_params) for layer in layers}) == 1
