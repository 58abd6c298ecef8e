"""The load checks, one at a time and in memory. test_source.py runs them together, on files."""

import pytest

from clearspan.repository import checks
from clearspan.repository.checks.devices import check_devices
from clearspan.repository.checks.mutes import check_mutes
from clearspan.repository.checks.name import check_name
from clearspan.repository.checks.sharing import asks_to_share, check_sharing
from clearspan.repository.gpus import Gpus
from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from harness import NUMBERS, param


def test_a_name_unlike_the_folders_is_an_error_at_its_line(model_source):
    (finding,) = check_name(model_source('max_batch_size: 4\nname: "other"'))
    assert (finding.code, finding.severity) == ("config_invalid", "error")
    assert finding.context["where"] == "models/m/config.pbtxt:2"


def test_the_name_may_be_left_out(model_source):
    assert not list(check_name(model_source("")))


def test_a_missing_gpu_is_an_error_only_if_one_is_required(model_source):
    config = "instance_group { kind: KIND_GPU }"
    (lenient,) = check_devices(model_source(config))
    (strict,) = check_devices(model_source(config, require_gpu=True))
    assert (lenient.severity, strict.severity) == ("warning", "error")
    assert not list(check_devices(model_source(config, gpus=Gpus(1))))


def test_our_name_for_weight_sharing_wins_over_tritons(model_source):
    config = 'backend: "pytorch"\n'
    tritons, ours = param("ENABLE_WEIGHT_SHARING", "true"), param("CLEARSPAN_SHARE_WEIGHTS", "off")

    sources = [model_source(config + more) for more in ("", tritons, tritons + ours)]

    assert [asks_to_share(source) for source in sources] == [None, True, False]
    assert not [finding for source in sources for finding in check_sharing(source)]


def test_weight_sharing_that_cannot_be_read_or_done_is_flagged(model_source):
    unsure = 'backend: "onnxruntime"\n' + param("CLEARSPAN_SHARE_WEIGHTS", "maybe")

    (invalid,) = check_sharing(model_source(unsure))
    (ignored,) = check_sharing(model_source(param("CLEARSPAN_SHARE_WEIGHTS", "true")))

    assert (invalid.code, ignored.code) == ("config_invalid", "setting_ignored")
    assert not list(check_sharing(model_source(param("ENABLE_WEIGHT_SHARING", "mine"))))


def test_a_misspelt_sharing_parameter_is_flagged(model_source):
    config = 'backend: "onnxruntime"\n' + param("CLEARSPAN_SHARE_WEIGHT", "false")

    (ignored,) = check_sharing(model_source(config))

    assert ignored.hint == "did you mean `CLEARSPAN_SHARE_WEIGHTS`?"


def test_a_listed_check_is_run_by_both_serve_and_check(repository, monkeypatch):
    """A server reads a model with `read_model`, and `clearspan check` makes a survey."""

    def check_toy(source):
        yield source.finding(SETTING_IGNORED, (), "a toy finding", "ignore it")

    monkeypatch.setattr(checks, "CHECKS", [check_toy])
    for findings in (repository.read("").findings, repository.survey().findings):
        assert [finding.message for finding in findings] == ["a toy finding"]


def test_a_remote_model_may_mute_warnings_too(model_source):
    parameters = {"endpoint": "node:8001", "CLEARSPAN_MUTE": "nan_output"}
    config = 'backend: "remote"\n' + "".join(param(*pair) for pair in parameters.items())

    assert checks.run_checks(model_source(config)) == []


def test_a_mute_with_a_slip_in_its_tensor_is_pointed_out(model_source):
    rules = (
        "nan_output:m, nan_output:m:OUT, nan_output:out, nan_output:OUT, nan_output:for_a_callee"
    )

    findings = check_mutes(model_source(NUMBERS + param("CLEARSPAN_MUTE", rules)))

    assert [each.hint[:13] for each in findings] == ["leave out the"] * 2 + ["did you mean "]


@pytest.mark.parametrize(
    "key", ["CLEARSPAN_PAD", "CLEARSPAN_TRIM", "CLEARSPAN_SHARE_WEIGHTS", "CLEARSPAN_WHEN:step"]
)
def test_a_remote_model_is_told_once_of_a_parameter_for_local_ones(model_source, key):
    config = 'backend: "remote"\n' + param("endpoint", "node:8001") + param(key, "true")

    (finding,) = checks.run_checks(model_source(config))

    assert finding.code == "setting_ignored" and key in finding.message
