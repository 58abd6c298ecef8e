"""Under --error-text=plain, locations are masked and all else is kept."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan.privacy.plain_errors import mask_locations, plain_finding
from clearspan_engines.findings.finding import Finding


def finding(message, hint="", verbatim="", **context):
    return Finding("model_error", "error", "INTERNAL", message, hint, context, verbatim=verbatim)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("No such file: '/srv/my models/a.bin'", "No such file: '<path>'"),
        ("see models/m/1/model.py:26.", "see <path>."),
        ("in config.pbtxt:3: no `dims`", "in <path>: no `dims`"),
        ("cannot open ./weights or ~/weights", "cannot open <path> or <path>"),
        ("libcudnn.so.9: not found", "<path>: not found"),
        ("/onnxruntime_src/core/reshape.h:45 failed", "<path> failed"),
        ("lost 10.0.0.5:8001, then gpu-node:8001", "lost <address>, then <address>"),
        ("ipv4:127.0.0.1:9: refused", "<address>: refused"),
        ("failed ('10.1.2.3', 5432)", "failed ('<address>', 5432)"),
        ("at [fd00::5]:8001", "at [<address>]:8001"),
        ("Pool(host='features', port=80)", "Pool(host='<address>', port=80)"),
        ("GET http://user:pw@store/a/b failed", "GET <address> failed"),
        ("cannot resolve db.prod.svc", "cannot resolve <address>"),
        ("cannot reach ('db-primary', 5432)", "cannot reach ('<address>', 5432)"),
        ("db.example.com port 5432 refused", "<address> port 5432 refused"),
        ("no file /v1/private/key.pem", "no file <path>"),
    ],
)
def test_a_location_is_masked(text, masked):
    assert mask_locations(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "input `input:0` is FP32 [1, 3], but model `m` expects FP16/BF16 on cuda:0",
        "inference is POST /v2/models/NAME/infer",
        "send application/json over HTTP/1.1, and/or 3/4 of it",
        "ZeroDivisionError: 1 / 0 at 12:30:45 in std::vector, version 1.2.3",
    ],
)
def test_other_text_is_kept(text):
    assert mask_locations(text) == text


@given(st.text(min_size=1))
def test_a_models_own_text_is_verbatim(text):
    assert plain_finding(finding("model `m` answered with ...", verbatim=text)).message == text


def test_names_that_look_like_paths_are_kept_and_places_are_dropped():
    names = {"model": "net.onnx", "tensor": "/head/Conv_output_0"}
    original = finding(
        "`net.onnx` at node7 has no `/head/Conv_output_0`",
        "edit models/net/config.pbtxt",
        where="models/net/config.pbtxt:4",
        endpoint="node7",
        stack=["serve at /srv/app.py:3"],
        **names,
    )

    plain = plain_finding(original)

    assert plain.message == "`net.onnx` at <address> has no `/head/Conv_output_0`"
    assert plain.hint == "edit <path>"
    assert plain.context == names | {"stack": ["serve at <path>"]}
    assert original.context["where"] == "models/net/config.pbtxt:4"


def test_the_files_that_a_hint_lists_are_masked_whatever_their_names():
    listing = finding("it is missing", "put it there; repository/m/1 holds `key.pem`, `notes`")

    assert plain_finding(listing).hint == "put it there; <path> holds <path>"
