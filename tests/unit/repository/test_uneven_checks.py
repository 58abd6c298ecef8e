"""Each mistake in CLEARSPAN_PAD, CLEARSPAN_TRIM, `batch_input` and `batch_output` is named."""

import pytest

from clearspan.repository.checks.ignored import check_ignored
from clearspan.repository.checks.padding import check_padding
from clearspan.repository.checks.ragged import check_ragged
from clearspan.repository.config.json_form import config_to_json
from clearspan.repository.model_source import signature_of
from clearspan.repository.reader import complete
from clearspan.repository.survey import inspect_model_files
from harness import inp, out, param
from harness.saved_models import graph

BATCHING = "max_batch_size: 8 dynamic_batching {}\n"
TENSORS = (
    inp("ids", "INT8", [-1])
    + inp("mask", "BOOL", [-1])
    + inp("half", "FP16", [-1], "optional: true")
    + inp("seed", "INT32", [1])
    + out("vectors", "FP32", [-1, 4])
    + out("score", "FP32", [1])
)
RAGGED = (
    'backend: "onnxruntime"\n' + BATCHING + inp("flat", "FP32", [-1], "allow_ragged_batch: true")
)


def config(pad="ids=0", trim="vectors=ids", head=BATCHING):
    given = {"CLEARSPAN_PAD": pad, "CLEARSPAN_TRIM": trim}
    return head + TENSORS + "".join(param(*pair) for pair in given.items() if pair[1] is not None)


def said(findings):
    return [f"{each.severity} {each.code}: {each.message}; {each.hint}" for each in findings]


def test_right_settings_reach_the_signature_with_no_finding(model_source):
    source = model_source(config(" ids = -1, mask=false,half=-inf, "))
    assert not list(check_padding(source))
    signature = signature_of(source, 1)
    assert signature.pad_values == {"ids": b"\xff", "mask": b"\0", "half": b"\x00\xfc"}
    assert signature.trims == {"vectors": ("ids",)}


@pytest.mark.parametrize(
    ("text", "start", "words"),
    [
        (config("idz=0"), "error", "`idz`, which is not an input; did you mean `ids`?"),
        (config("ids"), "error", "gives `ids` no value"),
        (config("", None), "error", "is empty"),
        (config("ids=0,ids=1"), "error", "lists `ids` twice"),
        (config("ids=128"), "error", "does not fit INT8; write a whole number from -128 to 127"),
        (config("ids=0.5"), "error", "does not fit INT8"),
        (config("ids=-inf"), "error", "does not fit INT8"),
        (config("ids=0,mask=2"), "error", "write true or false"),
        (config("ids=0,half=-1e9"), "error", "from -65504 to 65504"),
        (config("ids=0,seed=0"), "error", "dims [1] have no variable dimension"),
        (config(trim="vector=ids"), "error", "did you mean `vectors`?"),
        (config(trim="vectors=idz"), "error", "did you mean `ids`?"),
        (config(trim="vectors"), "error", "gives `vectors` no input"),
        (config(trim="ids=vectors"), "error", "write `vectors=ids`"),
        (config(trim="vectors=mask"), "error", "`mask`, which is not padded"),
        (config(pad=None), "error", "`ids`, which is not padded"),
        (config(trim="vectors=ids,score=ids"), "error", "`score`, whose dims [1]"),
        (config(trim="vectors=ids,vectors=ids"), "error", "lists `vectors` 2 times"),
        (config(head="max_batch_size: 8 sequence_batching {}"), "error", "`sequence_batching`"),
        (config(head="max_batch_size: 8\n"), "warning setting_ignored", "`dynamic_batching {}`"),
        (config(head=""), "warning setting_ignored", "`max_batch_size` is 0"),
        (config(trim=None, head='platform: "ensemble"'), "warning setting_ignored", "a step's"),
        (config(trim=None), "warning output_not_trimmed", "add `vectors=ids` to"),
        (
            config(trim="vectors=ids,pairs=ids") + out("pairs", "FP32", [-1, -1]),
            "warning output_not_trimmed",
            "gives only 1 of those lengths",
        ),
        (param("CLEARSPAN_PADDING", "ids=0"), "warning", "did you mean `CLEARSPAN_PAD`?"),
    ],
)
def test_a_mistake_in_padding_is_named_once(model_source, text, start, words):
    (found,) = said(check_padding(model_source(text)))
    assert found.startswith(start) and words in found


def test_an_untrimmed_output_that_auto_complete_adds_is_named(model_source):
    written = model_source('backend: "onnxruntime"\n' + param("CLEARSPAN_PAD", "ids=0"))
    written.provisional = True
    assert not list(check_padding(written))

    whole = model_source('backend: "onnxruntime"\n' + config(trim=None))
    completed = complete(written, config_to_json(whole.config))
    assert "output_not_trimmed" in [finding.code for finding in completed.findings]


@pytest.mark.parametrize(
    ("pad", "words"), [("idz=0", "did you mean `ids`?"), ("ids=0", "add `y=ids` to")]
)
def test_check_reads_the_tensors_that_a_config_leaves_to_its_onnx_file(repository, pad, words):
    model = graph("(int64[N, L] ids) => (int64[N, L] y) { y = Neg(ids) }")
    repository.add("m", param("CLEARSPAN_PAD", pad), {"1/model.onnx": model.SerializeToString()})
    survey = repository.survey()
    inspect_model_files(survey, 60)
    (found,) = said(survey.findings)
    assert words in found


def batch_input(target='"index"', source='"flat"', data_type="TYPE_INT32"):
    return (
        f"batch_input {{ target_name: [{target}] source_input: [{source}] data_type: {data_type} }}"
    )


def batch_output(target="vectors", source="flat"):
    return f'batch_output {{ target_name: "{target}" source_input: "{source}" }}'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (batch_input(source='"flats"'), "did you mean `flat`?"),
        (batch_input(source=""), "0 source inputs"),
        (batch_input(source='"half"'), "`half` is optional"),
        (batch_input(target=""), "no target_name"),
        (batch_input(target='"ids"'), "`ids` is taken"),
        (batch_input(data_type="TYPE_INT64"), "TYPE_INT32 or TYPE_FP32"),
        (batch_output("vector"), "did you mean `vectors`?"),
        (batch_output() * 2, "twice"),
        (batch_output("deep") + out("deep", "FP32", [2, -1]), "has only [-1]"),
        (batch_output(source="ids") + param("CLEARSPAN_PAD", "ids=0"), "`ids`, which is padded"),
    ],
)
def test_a_mistake_in_ragged_batching_is_an_error(model_source, text, words):
    (found,) = said(check_ragged(model_source(RAGGED + TENSORS + text)))
    assert found.startswith("error") and words in found


def test_only_engines_that_join_a_batch_act_on_batch_inputs_and_outputs(model_source):
    text = RAGGED + TENSORS + batch_input() + batch_output()
    onnx, python = model_source(text), model_source(text.replace("onnxruntime", "python"))
    assert not [*check_ragged(onnx), *check_ignored(onnx)]
    assert [each.context["field"] for each in check_ignored(python)] == [
        "batch_input",
        "batch_output",
    ]
