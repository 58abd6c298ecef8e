"""FORCE_CPU_ONLY_INPUT_TENSORS gets a warning only where Triton would behave differently."""

import pytest

from clearspan.repository.checks.ignored import check_ignored
from clearspan.repository.gpus import Gpus
from harness import NUMBERS, inp, param

KEY = "FORCE_CPU_ONLY_INPUT_TENSORS"
ON_GPU = "instance_group { kind: KIND_GPU }\n"
ON_CPU = "instance_group { kind: KIND_CPU }\n"


@pytest.mark.parametrize(
    ("config", "gpus"),
    [
        pytest.param(NUMBERS, 1, id="placed by default"),
        pytest.param(NUMBERS + ON_CPU, 1, id="an ensemble's earlier step may use the GPU"),
        pytest.param(NUMBERS + ON_GPU, 0, id="checked far from its GPU"),
        pytest.param("", 1, id="the inputs are left to auto-complete"),
    ],
)
def test_asking_for_inputs_on_a_gpu_is_flagged(model_source, config, gpus):
    (finding,) = check_ignored(model_source(param(KEY, "no") + config, gpus=Gpus(gpus)))

    assert (finding.code, finding.severity) == ("setting_ignored", "warning")
    assert (finding.context["field"], finding.context["where"]) == (KEY, "models/m/config.pbtxt:1")


@pytest.mark.parametrize(
    ("config", "gpus"),
    [
        pytest.param(NUMBERS + ON_GPU, 1, id="absent"),
        pytest.param(NUMBERS + ON_GPU + param(KEY, "yes"), 1, id="the default"),
        pytest.param(NUMBERS + param(KEY, "no"), 0, id="no GPU"),
        pytest.param(inp("IN", "STRING", [1]) + param(KEY, "no"), 1, id="only strings"),
        pytest.param('backend: "onnxruntime"\n' + param(KEY, "no"), 1, id="another backend"),
    ],
)
def test_nothing_is_said_where_triton_does_the_same(model_source, config, gpus):
    assert not list(check_ignored(model_source(config, gpus=Gpus(gpus))))


def test_a_value_that_triton_refuses_is_flagged_by_both_serve_and_check(repository):
    for findings in (repository.read(param(KEY, "false")).findings, repository.survey().findings):
        (finding,) = [each for each in findings if each.context.get("field") == KEY]
        assert finding.severity == "warning"
        assert "is `false`, for which Triton would refuse" in finding.message
