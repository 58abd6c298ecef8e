"""An ensemble that lacks a step's output points at the misspelling, if that is the cause."""

import pytest

from harness import (
    NUMBERS,
    Server,
    ensemble,
    ints,
    json_tensor,
    out,
    param,
    python_model,
    scale,
    step,
)

# The input chooses the output to misspell, or with 2 to leave out.
FIRST = """
class TritonPythonModel:
    def execute(self, requests):
        (choice,) = requests[0].inputs()[0].as_numpy()
        outputs = [pb_utils.Tensor("WANTD" if choice == 1 else "WANTED", np.array([True]))]
        if choice != 2:
            outputs.append(pb_utils.Tensor("OUTT" if choice == 0 else "OUT", np.int32([1])))
        return [pb_utils.InferenceResponse(outputs)]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pipeline = ensemble(
        "pipeline",
        NUMBERS + param("CLEARSPAN_WHEN:second", "wanted"),
        step("first", {"IN": "IN"}, {"OUT": "between", "WANTED": "wanted"}),
        step("second", {"IN": "between"}, {"OUT": "OUT"}),
    )
    first = python_model("first", NUMBERS + out("WANTED", "BOOL", [1]), FIRST)
    with Server(tmp_path_factory.mktemp("misspelt"), [first, scale("second", 2), pipeline]) as it:
        yield it


def failure(server, choice):
    body = {"inputs": [json_tensor("IN", ints([choice]))]}
    error = server.http.post("/v2/models/pipeline/infer", json=body).json()
    assert error["code"] == "output_missing"
    return error


@pytest.mark.parametrize(("choice", "sent", "meant"), [(0, "OUTT", "OUT"), (1, "WANTD", "WANTED")])
def test_a_misspelt_input_or_condition_of_the_next_step_is_named(server, choice, sent, meant):
    error = failure(server, choice)

    assert f"it sent `{sent}`" in error["hint"] and f"name it `{meant}`" in error["hint"]
    assert "first/1/model.py" in error["context"]["where"]


def test_an_output_that_is_just_left_out_gets_the_usual_advice(server):
    assert "send it every time" in failure(server, 2)["hint"]
