"""A warning that someone has accepted is counted, and its requests are treated as healthy."""

import uuid

import numpy as np
import pytest

from harness import ensemble, inp, out, param, python_model, step

TENSORS = inp("X", "FP32", [-1]) + out("A", "FP32", [1]) + out("B", "FP32", [1])
# Both outputs are longer than the config says, which Triton delivers all the same.
SOURCE = """
class TritonPythonModel:
    def execute(self, requests):
        tensors = [pb_utils.Tensor(name, np.zeros(2, np.float32)) for name in "AB"]
        return [pb_utils.InferenceResponse(tensors) for _ in requests]
"""
NAN = SOURCE.replace("np.zeros(2, np.float32)", "np.float32([np.nan])")
MISNAMED = SOURCE.replace("np.zeros(2,", "np.zeros(1,").replace('"AB"', '"Ab"')
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="nan", requested_output_names=["A", "B"], inputs=requests[0].inputs()
        )
        return [pb_utils.InferenceResponse(call.exec().output_tensors())]
"""
INPUTS = {"X": np.zeros(1, np.float32)}


def loose(name, mute="", more=""):
    return python_model(name, TENSORS + more + param("CLEARSPAN_MUTE", mute), SOURCE)


MODELS = [
    loose("by_flag"),
    loose(
        "by_config",
        "setting_ignored,\\n shape_mismatch,",
        "model_operations {op_library_filename: 'x'}\n",
    ),
    loose("one_tensor", "shape_mismatch:A"),
    loose("misspelt", "shape_mismtach"),
    loose("reloaded", "shape_mismatch"),
    python_model("nan", TENSORS + param("CLEARSPAN_MUTE", "nan_output"), NAN),
    python_model("calls_nan", TENSORS, CALLER),
    python_model("misnamed", TENSORS + param("CLEARSPAN_MUTE", "output_undeclared"), MISNAMED),
    ensemble(
        "pipeline",
        inp("X", "FP32", [-1]) + out("A", "FP32", [1]),
        step("by_flag", {"X": "X"}, {"A": "A"}),
    ),
]
FLAGS = [
    "--mute=shape_mismatch:by_flag",
    "--mute=nan_output:by_falg",
    "--capture=failures",
    "--model-control-mode=explicit",
    "--load-model=*",
]


def trace_of(server, client, model):
    client.infer(model, INPUTS, request_id=(id := str(uuid.uuid4())))
    return server.trace(id)


def test_a_muted_warning_is_only_counted(server, http_client):
    for model in ("by_flag", "pipeline", "by_config"):
        trace = trace_of(server, http_client, model)
        assert (trace["status"], trace["findings"]) == ("ok", [])

    counted = server.findings(model="by_flag") + server.findings(model="by_config")
    assert {(each["severity"], each["context"]["muted"]) for each in counted} == {("info", True)}
    assert server.metric("clearspan_findings_total", model="by_flag", severity="info") == 3
    assert not server.metric("clearspan_findings_total", model="by_flag", severity="warning")
    logged = {e["event"] for e in server.log_events() if e.get("model") in ("by_flag", "by_config")}
    assert logged == {"model_ready"}
    assert "muted" in server.cli("findings", "--model", "by_config").stdout


@pytest.mark.parametrize("model", ["calls_nan", "misnamed"])
def test_a_muted_fault_does_not_come_back_under_another_model_or_code(server, http_client, model):
    assert trace_of(server, http_client, model)["findings"] == []


def test_other_tensors_are_still_reported(server, http_client):
    (finding,) = trace_of(server, http_client, "one_tensor")["findings"]

    assert finding["context"]["tensor"] == "B"


def test_a_misspelt_code_is_pointed_out_and_the_model_still_loads(server, http_client):
    (finding,) = server.findings("setting_ignored", "misspelt")

    assert "did you mean `shape_mismatch`" in finding["hint"]
    assert trace_of(server, http_client, "misspelt")["status"] == "flagged"


def test_a_misspelt_model_is_pointed_out(server):
    (finding,) = server.findings("flag_ignored")

    assert finding["hint"] == "did you mean `by_flag`?"


def test_the_config_that_serves_decides(server, http_client):
    def reload(model):
        model.write(server.repository)
        server.http.post("/v2/repository/models/reloaded/load", json={})
        return trace_of(server, http_client, "reloaded")["status"]

    assert reload(loose("reloaded", more="max_batch_size: -1\n")) == "ok"
    assert reload(loose("reloaded")) == "flagged"
