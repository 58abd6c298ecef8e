"""The PyTorch engine, against the same modules called directly.

Each worker imports PyTorch, which takes seconds, so a model serves several tests where it can.
"""

import copy
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from harness import (
    LENIENT,
    Client,
    Server,
    assert_same,
    floats,
    inp,
    out,
    param,
    python_model,
    rejected,
    strings,
)
from harness.gpus import ON_CPU, ON_GPU, fake_gpus
from harness.saved_models import IN_FOURS, SavedModel
from harness.spans import batch_size

torch = pytest.importorskip("torch", reason="needs PyTorch; run .ci/install/torch.sh")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
torch.manual_seed(0)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(5, 3)
        self.dropout = torch.nn.Dropout()

    def forward(self, ids, Shift):
        hidden = self.dropout(self.words(ids)) - Shift[:, None]
        return hidden.sum(1), hidden.argmax(2)


class Mixed(torch.nn.Module):
    def forward(self, half, brain, words: list[str], size: torch.Tensor | None = None):
        if size is not None:
            half = torch.ones([int(size)])
        return half * 3, brain * 3, [word + "!" for word in words], brain + 1


class ByKey(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return {"difference": inputs["a"] - inputs["b"]}


class Nested(torch.nn.Module):
    def forward(self, pair, times: int, *, offset):
        return {"y": (pair["u"] - pair["v"]) * times + offset}


class Counter(torch.nn.Module):
    def forward(self, x, before, start):
        total = x + before * (1 - start)
        return total * 10, total


class Uneven(torch.nn.Module):
    def forward(self, logits, flat, counts):
        totals = [part.sum() for part in flat.split([int(count) for count in counts])]
        return logits.softmax(1), -flat, torch.stack(totals)[:, None]


NETWORK = Network()
IDS = np.array([[0, 1], [2, 3], [4, 0], [1, 1]])
SHIFT = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def scripted(name, module, config):
    config = f'platform: "pytorch_libtorch"\n{ON_CPU}{config}'
    return SavedModel(
        name, config, lambda folder: torch.jit.script(module).save(folder / "model.pt")
    )


def exported(name, module, config, *example, **options):
    def save(folder):
        torch.export.save(torch.export.export(module, *example, **options), folder / "model.pt2")

    return SavedModel(name, f'backend: "pytorch"\n{ON_CPU}{config}', save)


DLPACK = """
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

class TritonPythonModel:
    def execute(self, requests):
        x = from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "x").to_dlpack())
        brain = pb_utils.Tensor.from_dlpack("brain", to_dlpack(x.bfloat16()))
        assert brain.is_cpu() and torch.from_dlpack(brain).dtype == torch.bfloat16
        turned = pb_utils.Tensor.from_dlpack("turned", (x.requires_grad_() * 2).T)
        return [pb_utils.InferenceResponse([brain, turned])]
"""
# It doubles its input, has a model of its own kind double that, and doubles the answer.
DOUBLE_BF16 = """
import torch

def doubled(name, tensor):
    return pb_utils.Tensor.from_dlpack(name, torch.from_dlpack(tensor) * 2)

class TritonPythonModel:
    def execute(self, requests):
        given = pb_utils.get_input_tensor_by_name(requests[0], "IN")
        if callee := requests[0].request_id():
            call = pb_utils.InferenceRequest(model_name=callee, inputs=[doubled("IN", given)])
            (given,) = call.exec().output_tensors()
        return [pb_utils.InferenceResponse([doubled("OUT", given)])]
"""
BF16_PAIR = inp("IN", "BF16", [2]) + out("OUT", "BF16", [2])
ROWS = torch.export.Dim("rows", min=1, max=4)
ONE = torch.ones(1)
# Out of order, so that only the names can put them right.
NETWORK_OUTPUTS = out("best__1", "INT64", [2]) + out("sum__0", "FP32", [3])
MODELS = [
    python_model("outer_bf16", BF16_PAIR, DOUBLE_BF16),
    python_model("inner_bf16", BF16_PAIR, DOUBLE_BF16),
    scripted(
        "script",
        NETWORK,
        IN_FOURS + inp("Shift", "FP32", [3]) + inp("ids", "INT64", [2]) + NETWORK_OUTPUTS,
    ),
    exported(
        "export",
        copy.deepcopy(NETWORK).eval(),
        IN_FOURS + inp("Shift", "FP32", [3]) + inp("ids", "INT64", [2]) + NETWORK_OUTPUTS,
        (torch.tensor(IDS), torch.tensor(SHIFT)),
        dynamic_shapes=({0: ROWS}, {0: ROWS}),
    ),
    scripted(
        "mixed",
        Mixed(),
        inp("WORDS__2", "STRING", [-1])
        + inp("HALF__0", "FP16", [2])
        + inp("BRAIN__1", "BF16", [2])
        + inp("SIZE__3", "INT64", [1], "optional: true")
        + out("half", "FP16", [2])
        + out("brain", "BF16", [2])
        + out("words", "STRING", [-1])
        + out("widened", "FP32", [2])
        + out("extra", "FP32", [1])
        + param("INFERENCE_MODE", "false")
        + param("INTRA_OP_THREAD_COUNT", 1)
        + param("ENABLE_WEIGHT_SHARING", "true")
        + param("ENABLE_NVFUSER", "true"),
    ),
    scripted(
        "by_key",
        ByKey(),
        inp("b", "FP32", [1]) + inp("a", "FP32", [1]) + out("difference", "FP32", [1]),
    ),
    exported(
        "nested",
        Nested(),
        "".join(inp(name, "FP32", [-1]) for name in ("offset", "pair_v", "pair_u"))
        + out("y", "FP32", [-1]),
        ({"u": ONE.clone(), "v": ONE.clone()}, 3),
        {"offset": ONE.clone()},
    ),
    scripted(
        "counter",
        Counter(),
        inp("x__0", "FP32", [1])
        + out("y__0", "FP32", [1])
        + """max_batch_size: 2 sequence_batching {
            control_input {
              name: "start__2" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
            state {
              input_name: "before__1" output_name: "after__1" data_type: TYPE_FP32 dims: [1] } }""",
    ),
    scripted(
        "swapped",
        NETWORK,
        inp("Shift__0", "FP32", [3]) + inp("ids__1", "INT64", [2]) + NETWORK_OUTPUTS,
    ),
    scripted(
        "uneven",
        Uneven(),
        IN_FOURS
        + inp("padded", "BF16", [-1])
        + inp("ragged", "FP32", [-1], "allow_ragged_batch: true")
        + out("shares", "BF16", [-1])
        + out("negated", "FP32", [-1])
        + out("total", "FP32", [1])
        + param("CLEARSPAN_PAD", "padded=-inf")
        + param("CLEARSPAN_TRIM", "shares=padded")
        + """batch_input { target_name: "sizes" source_input: "ragged" data_type: TYPE_INT32 }
            batch_output { target_name: "negated" source_input: "ragged" }""",
    ),
    scripted("unfed", NETWORK, inp("ids", "INT64", [2]) + NETWORK_OUTPUTS),
    SavedModel(
        "checkpoint",
        ON_CPU + inp("ids", "INT64", [2]) + NETWORK_OUTPUTS,
        lambda folder: torch.save(NETWORK.state_dict(), folder / "model.pt"),
    ),
    python_model(
        "dlpack",
        ON_CPU
        + inp("x", "FP32", [1, 2])
        + out("brain", "BF16", [1, 2])
        + out("turned", "FP32", [2, 1]),
        DLPACK,
    ),
]
FLAGS = LENIENT
MIXED = {
    "HALF__0": np.array([0.1, 7], np.float16),
    "BRAIN__1": np.array([0.1, 1e30], ml_dtypes.bfloat16),
    "WORDS__2": strings([b"hi", "é".encode()]),
}


def directly(rows):
    with torch.inference_mode():
        outputs = copy.deepcopy(NETWORK).eval()(torch.tensor(IDS[rows]), torch.tensor(SHIFT[rows]))
    return [output.numpy() for output in outputs]


@pytest.mark.parametrize("model", ["script", "export"])
def test_each_request_of_a_batch_gets_what_the_module_gives_it(server, client, model):
    parts, id = (slice(0, 1), slice(1, 4)), f"{model}-{client.protocol}"
    replies = [
        client.submit(model, {"ids": IDS[p], "Shift": SHIFT[p]}, request_id=id) for p in parts
    ]
    for part, reply in zip(parts, replies, strict=True):
        assert_same(reply.result()["sum__0"], directly(part)[0])
        assert_same(reply.result()["best__1"], directly(part)[1])
    assert batch_size(server, id) == 2


@pytest.mark.parametrize("model", ["script", "export"])
def test_a_bad_input_fails_alone_and_shows_no_source(grpc_client, model):
    good = grpc_client.submit(model, {"ids": IDS[:3], "Shift": SHIFT[:3]})
    bad = grpc_client.submit(model, {"ids": IDS[3:] + 9, "Shift": SHIFT[3:]})
    assert_same(good.result()["sum__0"], directly(slice(3))[0])
    assert "index out of range in self" in str(bad.exception())
    assert "Traceback" not in str(bad.exception())


def test_a_python_model_computes_with_bf16_from_its_client_and_from_a_call(grpc_client):
    values = np.array([1.5, -2], ml_dtypes.bfloat16)

    result = grpc_client.infer("outer_bf16", {"IN": values}, request_id="inner_bf16")

    assert_same(result["OUT"], np.array([12, -16], ml_dtypes.bfloat16))


def test_fp16_bf16_and_strings(grpc_client):
    result = grpc_client.infer("mixed", MIXED, ["half", "brain", "words", "widened"])
    brain = torch.tensor([0.1, 1e30], dtype=torch.bfloat16)
    assert_same(result["half"], (torch.tensor(MIXED["HALF__0"]) * 3).numpy())
    assert_same(result["brain"], (brain * 3).float().numpy().astype(ml_dtypes.bfloat16))
    assert_same(result["widened"], (brain + 1).float().numpy())
    assert result["words"].tolist() == [b"hi!", "é!".encode()]


def test_an_output_that_forward_does_not_return_is_named(grpc_client):
    with rejected(naming="no output `extra`: `forward` returned 4 value(s)"):
        grpc_client.infer("mixed", MIXED)


def test_out_of_memory_is_a_finding_and_the_model_goes_on(server, grpc_client):
    with rejected(naming="out of memory"):
        grpc_client.infer("mixed", MIXED | {"SIZE__3": np.array([1 << 58])}, ["half"])
    (finding,) = server.findings("out_of_memory", "mixed")
    assert "SIZE__3 INT64 [1]" in finding["context"]["input_shapes"]
    assert grpc_client.infer("mixed", MIXED, ["half"])["half"].shape == (2,)


def test_a_setting_without_effect_is_flagged(server):
    (finding,) = server.findings("setting_ignored", "mixed")
    assert finding["context"]["field"] == "ENABLE_NVFUSER"


def test_dicts_go_by_key(client):
    assert client.infer("by_key", {"a": floats([5]), "b": floats([2])}).lists() == {
        "difference": [3]
    }


def test_an_export_keeps_its_nesting_constants_and_keywords(client):
    inputs = {"pair_u": floats([5]), "pair_v": floats([1]), "offset": floats([0.5])}
    assert client.infer("nested", inputs).lists() == {"y": [12.5]}


def test_a_size_that_was_fixed_at_export_says_how_to_free_it(server, http_client):
    with rejected():
        http_client.infer("nested", dict.fromkeys(("pair_u", "pair_v", "offset"), floats([1, 2])))
    assert "dynamic_shapes" in server.findings("execute_raised", "nested")[0]["hint"]


def test_a_sequence_gets_its_controls_and_state(grpc_client):
    totals = [
        grpc_client.infer(
            "counter", {"x__0": floats([[n]])}, sequence_id=7, sequence_start=n == 1
        ).lists()
        for n in (1, 2, 3)
    ]
    assert totals == [{"y__0": [[10]]}, {"y__0": [[30]]}, {"y__0": [[60]]}]


@pytest.mark.parametrize(
    ("model", "cause"),
    [("unfed", "no input of its config supplies `Shift`"), ("checkpoint", "from `torch.save`")],
)
def test_a_failed_load_names_its_cause(server, model, cause):
    assert cause in server.findings("load_failed", model)[0]["message"]


def test_python_models_exchange_torch_tensors_through_dlpack(grpc_client):
    result = grpc_client.infer("dlpack", {"x": floats([[1.5, 2]])})
    assert_same(result["brain"], np.array([[1.5, 2]], ml_dtypes.bfloat16))
    assert_same(result["turned"], floats([[3], [4]]))


def test_a_build_without_cuda_on_a_gpu_machine_runs_on_the_cpu_and_says_so(tmp_path):
    (model,) = [model for model in MODELS if model.name == "by_key"]
    model = replace(model, config=model.config.replace(ON_CPU, ON_GPU))
    with Server(tmp_path, [model], env=fake_gpus(tmp_path)) as server:
        assert "cannot use CUDA" in server.findings("cpu_fallback")[0]["message"]
        with Client(server, "http") as client:
            assert client.infer("by_key", {"a": floats([5]), "b": floats([2])})["difference"] == 3


def test_a_files_flaw_is_reported_at_load_and_only_there(server):
    codes = ("tensor_misbound", "training_mode", "batch_size_fixed")
    found = [(f["code"], f["context"]["model"]) for code in codes for f in server.findings(code)]
    assert found == [("tensor_misbound", "swapped")]


def test_healthy_models_log_nothing(server):
    assert not [event for event in server.log_events() if event["event"] == "model_output"]


def test_padded_and_ragged_inputs_of_any_lengths_are_one_run(server, grpc_client):
    def submit(length):
        inputs = {"padded": np.ones((1, length), ml_dtypes.bfloat16)}
        inputs["ragged"] = np.full((1, 9 - length), length, np.float32)
        return grpc_client.submit("uneven", inputs, request_id="uneven")

    for length, reply in [(length, submit(length)) for length in (1, 2, 4, 8)]:
        assert reply.result().lists() == {
            "shares": [[1 / length] * length],
            "negated": [[-length] * (9 - length)],
            "total": [[length * (9 - length)]],
        }
    assert batch_size(server, "uneven") == 4
    assert not server.findings(model="uneven")
