"""Large inputs that a worker reads straight from a front end's memory."""

from pathlib import Path

import numpy as np

from harness import NUMBERS, ensemble, inp, out, python_model, rejected, step, wait_until
from harness.saved_models import graph, onnx_model

FLAGS = ["--frontends=1", "--capture=all"]
LARGE = np.arange(300_000, dtype=np.int32)


def answering(name, body):
    """A model whose `answer(self, x)` has this body."""
    source = f"""
        import os, resource
        class TritonPythonModel:
            kept = []
            def answer(self, x):
                {body}
            def execute(self, requests):
                x = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
                return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", self.answer(x))])]
        """
    return python_model(name, NUMBERS, source)


MODELS = [
    answering("in_place", "x += 1; return x"),
    answering("keeps", "self.kept.append(x); return np.int32([each[-1] for each in self.kept])"),
    answering("pid", "self.kept[:] = [x]; return np.int32([os.getpid()])"),
    answering("no_files", "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3)); return x[-1:]"),
    answering("crashes", "x[0] and os.abort(); return x[-1:]"),
    ensemble(
        "twice",
        inp("IN", "INT32", [-1]) + out("A", "INT32", [-1]) + out("B", "INT32", [-1]),
        step("in_place", {"IN": "IN"}, {"OUT": "A"}),
        step("in_place", {"IN": "IN"}, {"OUT": "B"}),
    ),
    onnx_model(
        "threads",
        graph("(int32[n] IN) => (int32[n] OUT) { OUT = Add(IN, IN) }"),
        NUMBERS + "instance_group { kind: KIND_CPU count: 2 }",
    ),
]


def private_mappings(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sum("rw-p" in line and "memfd:clearspan" in line for line in lines)


def test_a_large_input_is_mapped_until_the_model_drops_it(client):
    (pid,) = client.infer("pid", {"IN": LARGE})["OUT"]
    wait_until(lambda: private_mappings(pid) == 1, "only the kept input is mapped")

    client.infer("pid", {"IN": LARGE[:1]})
    wait_until(lambda: private_mappings(pid) == 0, "the input is unmapped")


def test_a_write_to_an_input_changes_neither_another_step_nor_the_capture(
    server, grpc_client, tmp_path
):
    result = grpc_client.infer("twice", {"IN": LARGE}, request_id="written")

    assert np.array_equal(result["A"], LARGE + 1) and np.array_equal(result["B"], LARGE + 1)
    saved = tmp_path / "saved.npz"
    wait_until(lambda: server.cli("capture", "written", "--npz", saved).returncode == 0, "stored")
    with np.load(saved) as arrays:
        assert np.array_equal(arrays["IN"], LARGE)


def test_inputs_that_a_model_keeps_stay_as_they_were_sent(grpc_client):
    for number in range(40):
        lasts = grpc_client.infer("keeps", {"IN": LARGE + number})["OUT"]

    assert lasts.tolist() == [LARGE[-1] + number for number in range(40)]


def test_instances_that_share_a_worker_give_the_right_answers(grpc_client):
    for number in range(4):
        doubled = grpc_client.infer("threads", {"IN": LARGE + number})["OUT"]
        assert np.array_equal(doubled, 2 * (LARGE + number))


def test_a_worker_that_has_no_descriptor_left_is_replaced_and_the_request_runs(server, grpc_client):
    for _ in range(2):
        assert grpc_client.infer("no_files", {"IN": LARGE})["OUT"] == LARGE[-1]

    (finding,) = server.findings("worker_crashed", model="no_files")
    assert "could not map a large input into its memory: Too many open files" in finding["message"]


def test_the_replacement_of_a_crashed_worker_borrows_too(grpc_client):
    with rejected("INTERNAL", naming="SIGABRT"):
        grpc_client.infer("crashes", {"IN": LARGE + 1})

    assert grpc_client.infer("crashes", {"IN": LARGE})["OUT"] == LARGE[-1]
