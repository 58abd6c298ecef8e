"""`serve_repository` serves real models, and fails the test for each finding exactly once."""

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from clearspan.testing import FindingError, serve_repository
from harness import DECOUPLED, NUMBERS, ensemble, floats, inp, ints, out, python_model, scale, step

INVERSE = python_model(
    "inverse",
    inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1]),
    """
    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            values = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()
            inverse = np.array([1 / value for value in values.tolist()], np.float32)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.sqrt(inverse))])]
    """,
)
COUNT = python_model(
    "count",
    NUMBERS + DECOUPLED,
    """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for number in pb_utils.get_input_tensor_by_name(request, "IN").as_numpy():
                    output = pb_utils.Tensor("OUT", np.array([12 // int(number)], np.int32))
                    sender.send(pb_utils.InferenceResponse([output]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
CONTROLS = python_model(
    "controls",
    NUMBERS + DECOUPLED + "sequence_batching {}",
    """
    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            seen = np.array([request.correlation_id(), request.flags()], np.int32)
            response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", seen)])
            request.get_response_sender().send(response, 1)
    """,
)
MODELS = [
    INVERSE,
    COUNT,
    CONTROLS,
    scale("double", 2),
    ensemble(
        "quadruple",
        NUMBERS,
        step("double", {"IN": "IN"}, {"OUT": "half"}),
        step("double", {"IN": "half"}, {"OUT": "OUT"}),
    ),
    python_model("broken", NUMBERS, "import no_such_module"),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve") / "my models"
    for model in MODELS:
        model.write(folder)
    return folder


@pytest.fixture(scope="module")
def served(repository):
    with serve_repository(
        repository, models=["inverse", "count", "controls", "quadruple"]
    ) as served:
        yield served


def infer_with_own_client(served, value):
    tensor = grpcclient.InferInput("IN", [1], "FP32").set_data_from_numpy(floats([value]))
    with grpcclient.InferenceServerClient(served.grpc_address) as client:
        return client.infer("inverse", [tensor]).as_numpy("OUT")


def codes_of(raised):
    return [finding.code for finding in raised.value.findings]


def test_an_ensemble_brings_its_steps(served):
    assert served.infer("quadruple", {"IN": ints([1, 2])})["OUT"].tolist() == [4, 8]


def test_plain_values_take_the_declared_type(served):
    assert served.infer("inverse", {"IN": [4, 16]})["OUT"].tolist() == [0.5, 0.25]


def test_probing_the_server_is_no_fault(served):
    with grpcclient.InferenceServerClient(served.grpc_address) as client:
        assert client.is_server_ready() and not client.is_model_ready("broken")
    served.check()


def test_a_stream_gives_each_response(served):
    responses = served.stream("count", {"IN": ints([1, 2, 3])})
    assert [response["OUT"].item() for response in responses] == [12, 6, 4]


def test_streams_form_a_sequence_by_arguments_or_by_parameters(served):
    (first,) = served.stream("controls", {"IN": [0]}, sequence_id=7, sequence_start=True)
    ending = {"sequence_id": 7, "sequence_end": True}
    (last,) = served.stream("controls", {"IN": [0]}, parameters=ending, version=None, outputs=None)

    assert [first["OUT"].tolist(), last["OUT"].tolist()] == [[7, 1], [7, 2]]


def test_a_parameter_that_cannot_be_sent_is_named(served):
    with pytest.raises(FindingError, match="parameter `sizes`"):
        served.stream("count", {"IN": [1]}, parameters={"sizes": [1]})


def test_a_stream_that_fails_midway_raises(served):
    with pytest.raises(FindingError, match="ZeroDivisionError"):
        served.stream("count", {"IN": ints([1, 0])})
    served.check()


def test_a_failure_is_explained_with_its_line_and_is_not_raised_again(served):
    for _ in range(2):
        with pytest.raises(FindingError, match=r"inverse/1/model\.py:7") as raised:
            served.infer("inverse", {"IN": floats([0])})
        assert codes_of(raised) == ["execute_raised"]
    served.check()
    assert "execute_raised" in [finding.code for finding in served.findings()]


@pytest.mark.parametrize(
    ("model", "inputs", "code"),
    [
        ("inverse", {"IN": floats([-1])}, "nan_output"),
        ("inverse", {"IN": np.ones(1, np.float64)}, "input_mismatch"),
        ("invers", {"IN": floats([1])}, "unknown_model"),
    ],
)
def test_a_warning_or_a_refusal_raises(served, model, inputs, code):
    with pytest.raises(FindingError) as raised:
        served.infer(model, inputs)
    assert codes_of(raised) == [code]
    served.check()


def test_another_clients_failure_is_not_blamed_on_a_healthy_call(served):
    with pytest.raises(InferenceServerException):
        infer_with_own_client(served, 0)
    assert served.infer("inverse", {"IN": floats([4])})["OUT"].tolist() == [0.5]
    with pytest.raises(FindingError, match="execute_raised"):
        served.check()
    served.check()


def test_leaving_raises_what_the_tests_own_client_caused_unless_it_is_allowed(repository):
    before = psutil.Process().children(recursive=True)
    with (
        pytest.raises(FindingError) as raised,
        serve_repository(repository, models="inverse", allow=["execute_raised"]) as served,
    ):
        assert np.isnan(infer_with_own_client(served, -1))
        with pytest.raises(InferenceServerException):
            infer_with_own_client(served, 0)
        with pytest.raises(FindingError, match="execute_raised"):  # It has no outputs to return.
            served.infer("inverse", {"IN": floats([0])})

    assert codes_of(raised) == ["nan_output"]
    assert psutil.Process().children(recursive=True) == before
    with pytest.raises(RuntimeError, match="has stopped"):
        served.check()


def test_a_model_that_does_not_load_is_explained(repository):
    with (
        pytest.raises(FindingError, match=r"(?s)no_such_module.*broken/1/model\.py:3"),
        serve_repository(repository, models=["broken"]),
    ):
        pytest.fail("the block ran")


def test_a_failed_load_that_is_allowed_leaves_the_others_serving(repository):
    with serve_repository(repository, models=["broken", "double"], allow="load_failed") as served:
        assert served.infer("double", {"IN": [2]})["OUT"].tolist() == [4]
        assert [finding.code for finding in served.findings()] == ["load_failed"]


def test_a_wrong_folder_or_flag_is_named(repository):
    with pytest.raises(FileNotFoundError, match="nowhere"), serve_repository("nowhere"):
        pytest.fail("the block ran")
    with (
        pytest.raises(ValueError, match="did you mean --stall-secs"),
        serve_repository(repository, flags=["--stal-secs=1"]),
    ):
        pytest.fail("the block ran")
