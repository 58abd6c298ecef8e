"""Python models that do something unusual to their worker."""

import ml_dtypes
import numpy as np

from harness import (
    NUMBERS,
    Client,
    Model,
    Server,
    assert_same,
    inp,
    ints,
    needs,
    out,
    param,
    python_model,
    rejected,
    wait_until,
)

# It runs the method that its request's id names.
ERRANDS = """
import multiprocessing, threading

def lose_key():
    raise KeyError("lost in the child")

def in_child():
    thread = threading.Thread(target=lose_key)
    thread.start()
    thread.join()
    pb_utils.Logger.log_info("logged in the child")

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        value = getattr(self, request.request_id())(request)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([value or 0]))])]

    def fork(self, request):
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join()

    def label_with_bytes(self, request):
        family = pb_utils.MetricFamily("seen_total", "Seen", pb_utils.MetricFamily.COUNTER)
        family.Metric({"word": b"apple"}).increment(1)

    def call_with_a_bad_input(self, request):
        large = pb_utils.Tensor("IN", np.ones(4 << 20, np.int32))
        for bad in (np.zeros(1, complex), np.array(["\\ud800"], object)):
            inputs = [large, pb_utils.Tensor("BAD", bad)]
            try:
                pb_utils.InferenceRequest(model_name="errands", inputs=inputs).exec()
            except (TypeError, UnicodeError):
                pass
        with open("/proc/self/status") as status:
            return int(status.read().partition("RssShmem:")[2].split()[0]) >> 10

    def load_from_text(self, request):
        with open(__file__) as source:
            files = {"file:1/model.py": source.read()}
        pb_utils.load_model("copy", '{"backend": "python"}', files)

    def use_a_set_and_an_enum(self, request):
        pb_utils.Logger.log("by its enum", pb_utils.Logger.LogLevel.WARNING)
        return len(request.requested_output_names() & {"OUT", "OTHER"})

    def raise_in_cython(self, request):
        try:
            lose_key()
        except KeyError:
            np.random.default_rng().integers(-1)
"""
THROUGH_A_CAPSULE = """
class TritonPythonModel:
    def execute(self, requests):
        given = pb_utils.get_input_tensor_by_name(requests[0], "IN")
        answer = pb_utils.Tensor.from_dlpack("OUT", given.to_dlpack())
        assert answer.triton_dtype() == given.triton_dtype() == 14  # TYPE_BF16
        return [pb_utils.InferenceResponse([answer])]
"""
MODELS = [
    python_model("capsule", inp("IN", "BF16", [2]) + out("OUT", "BF16", [2]), THROUGH_A_CAPSULE),
    python_model("errands", NUMBERS, ERRANDS),
    Model("brain", "echo.py", inp("IN", "FP32", [1]) + out("OUT", "BF16", [1])),
]

FLAGS = ["--model-control-mode=explicit", "--load-model=*"]


def run(client, errand):
    return client.infer("errands", {"IN": ints([0])}, request_id=errand)["OUT"].item()


def test_a_forked_child_prints_its_own_faults_and_keeps_off_the_workers_socket(server, http_client):
    run(http_client, "fork")

    for text in ("KeyError: 'lost in the child'", "logged in the child"):
        wait_until(lambda text=text: text in server.log(), "the child's output is in the log")
    events = [event for span in server.trace("fork")["spans"] for event in span["events"]]
    assert [event["name"] for event in events] == ["response"]


def test_a_metrics_label_may_be_a_tensors_element(server, http_client):
    run(http_client, "label_with_bytes")

    assert server.metric("seen_total", word="apple") == 1


def test_a_call_that_cannot_be_sent_takes_no_shared_memory(http_client):
    shared_mib = run(http_client, "call_with_a_bad_input")

    assert shared_mib == 0


def test_the_files_of_a_load_may_be_text(server, http_client):
    run(http_client, "load_from_text")

    assert server.model_ready("copy")


def test_requested_outputs_are_a_set_and_log_levels_an_enum_as_in_triton(server, http_client):
    assert run(http_client, "use_a_set_and_an_enum") == 1
    wait_until(lambda: "by its enum" in server.log(), "the line is in the log")


def test_the_hint_for_bf16_does_not_turn_numbers_into_integers(server, http_client):
    http_client.infer("brain", {"IN": np.float32([1.5])})

    (finding,) = server.findings("dtype_mismatch", "brain")
    assert ".astype(ml_dtypes.bfloat16)" in finding["hint"]


def test_bf16_keeps_its_type_through_dlpack_without_pytorch(grpc_client):
    values = np.array([1.5, -2], ml_dtypes.bfloat16)

    assert_same(grpc_client.infer("capsule", {"IN": values})["OUT"], values)


def test_an_exception_from_cython_is_explained_under_python_3_10(tmp_path):
    config = NUMBERS + param("EXECUTION_ENV_PATH", needs.model_environment("python310"))
    with (
        Server(tmp_path, [python_model("errands", config, ERRANDS)]) as server,
        Client(server, "http") as client,
        rejected(naming="raised ValueError: high <= 0"),
    ):
        run(client, "raise_in_cython")
