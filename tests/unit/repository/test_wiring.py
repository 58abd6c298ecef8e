"""Ensembles: each mistake is found once, and sound graphs raise no alarm."""

import pytest

from clearspan.repository.checks.wiring import nodes_of
from clearspan.repository.drawing import draw_ensemble

DECOUPLED = "model_transaction_policy { decoupled: true }"


def tensor(side, name, dims="[ 4 ]", data_type="FP32", extra=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {extra} }}\n'


def model(dims="[ 4 ]", data_type="FP32"):
    return tensor("input", "IN", dims, data_type) + tensor("output", "OUT", dims, data_type)


def step(name, inputs, outputs, version="model_version: -1"):
    """A map given as one name is that of the model's IN or OUT."""
    inputs = {"IN": inputs} if isinstance(inputs, str) else inputs
    outputs = {"OUT": outputs} if isinstance(outputs, str) else outputs
    entries = [
        f'{side}_map {{ key: "{key}" value: "{value}" }}\n'
        for side, pairs in (("input", inputs), ("output", outputs))
        for key, value in pairs.items()
    ]
    return f'step {{ model_name: "{name}" {version}\n{"".join(entries)}}}\n'


ENDS = tensor("input", "X") + tensor("output", "Y")


@pytest.fixture
def ensemble(repository):
    """Write an ensemble beside a shelf of models, and return all the repository's findings."""
    repository.add("plain", model())
    repository.add("wide", model("[ 8 ]"))
    repository.add("free", model("[ -1 ]"))
    repository.add("rows", model("[ -1, 4 ]"))
    repository.add("ints", model(data_type="INT32"))
    repository.add("batcher", model() + "max_batch_size: 4")
    repository.add("words", model() + DECOUPLED)
    repository.add("tokens", model() + DECOUPLED)
    repository.add("lenient", model() + tensor("input", "HINT", extra="optional: true"))
    repository.add(
        "join", tensor("input", "LEFT") + tensor("input", "RIGHT") + tensor("output", "OUT")
    )
    repository.add("unknown", None, {"1/model.onnx": "weights"})

    def write(*steps, ends=ENDS, name="e"):
        config = f'platform: "ensemble"\n{ends}ensemble_scheduling {{\n{"".join(steps)}}}'
        repository.add(name, config, {})
        return repository.survey().findings

    return write


def join(left, right, out="Y"):
    return step("join", {"LEFT": left, "RIGHT": right}, out)


@pytest.mark.parametrize(
    "steps",
    [
        [step("plain", "a", "Y"), step("free", "X", "a")],
        [step("lenient", "X", "Y", "model_version: 1")],
        [step("batcher", "X", "a"), step("plain", "a", "Y")],
        [step("batcher", "X", "a"), step("rows", "a", "b"), step("batcher", "b", "Y")],
        [step("unknown", {"any": "X"}, {"thing": "Y"})],
        [step("words", "X", "a"), join("a", "X")],
        [step("plain", "X", "a"), step("words", "a", "b"), join("a", "b")],
        [step("words", "X", "a"), step("tokens", "a", "b"), join("a", "b")],
    ],
)
def test_sound_graph_has_no_finding(ensemble, steps):
    assert ensemble(*steps) == []


def test_independent_streams_may_meet_at_the_outputs(ensemble):
    ends = ENDS + tensor("output", "Z")
    assert ensemble(step("words", "X", "Y"), step("tokens", "X", "Z"), ends=ends) == []


def test_the_ensembles_own_reshape_is_what_steps_see(ensemble):
    ends = tensor("input", "X", "[ 2, 2 ]", extra="reshape { shape: 4 }") + tensor("output", "Y")
    assert ensemble(step("plain", "X", "Y"), ends=ends) == []


@pytest.mark.parametrize(
    ("steps", "code", "words"),
    [
        (
            [step("plain", "X", "pad_res_width"), step("free", "pad_width", "Y")],
            "ensemble_wiring",
            ["`pad_width`", "`pad_res_width`"],
        ),
        ([step("plain", "X", "y")], "ensemble_wiring", ["output `Y`", "`y`"]),
        ([step("plain", "X", "Y"), step("free", "X", "Y")], "ensemble_wiring", ["two writers"]),
        ([step("plain", "X", "X"), step("free", "X", "Y")], "ensemble_wiring", ["two writers"]),
        ([step("plain", {"INN": "X"}, "Y")], "ensemble_wiring", ["`INN`", "mean `IN`"]),
        ([step("plain", "X", {"OUTPUT": "Y"})], "ensemble_wiring", ["`OUTPUT`", "mean `OUT`"]),
        ([step("plain", {"X": "IN"}, "Y")], "ensemble_wiring", ["swap key and value"]),
        ([step("plain", "X", {"Y": "OUT"})], "ensemble_wiring", ["swap key and value"]),
        ([step("join", {"LEFT": "X"}, "Y")], "ensemble_wiring", ["required input `RIGHT`"]),
        ([step("plain", {}, "Y")], "ensemble_wiring", ["no `input_map`"]),
        ([step("plain", "X", {})], "ensemble_wiring", ["no `output_map`"]),
        (
            [step("unknown", "X", {"o": "a"}), step("wide", "a", "Y")],
            "shape_mismatch",
            ["FP32 [8]", "FP32 [4]"],
        ),
        (
            [step("ints", "X", "a"), step("unknown", "a", "Y")],
            "dtype_mismatch",
            ["INT32 [4]", "FP32 [4]", "models/ints/config.pbtxt:1"],
        ),
        ([join("X", "a", "Y"), step("plain", "Y", "a")], "ensemble_cycle", ["`join`", "`plain`"]),
        ([join("X", "Y")], "ensemble_cycle", ["step `join` -> `Y` -> step `join`"]),
        (
            [
                step("words", "X", "a"),
                step("tokens", "X", "b"),
                join("a", "b", "c"),
                join("c", "b"),
            ],
            "ensemble_streams",
            ["`words`", "`tokens`"],
        ),
        ([step("plian", "X", "Y")], "step_missing", ["`plian`", "mean `plain`"]),
        ([step("plain", "X", "Y", "")], "step_missing", ["version 0", "no `model_version`"]),
        ([step("plain", "X", "Y", "model_version: 2")], "step_missing", ["version 2", "are: 1"]),
        ([step("e", {"X": "X"}, {"Y": "Y"})], "ensemble_cycle", ["`e` -> `e`"]),
        ([step("${first}", "X", "Y")], "config_template", ["${first}"]),
    ],
)
def test_one_mistake_is_one_error(ensemble, steps, code, words):
    (finding,) = ensemble(*steps)
    assert (finding.code, finding.severity) == (code, "error")
    assert [word for word in words if word not in f"{finding.message} {finding.hint}"] == []
    assert finding.context["where"].startswith("models/e/config.pbtxt:")


def test_all_mistakes_are_found_at_once(ensemble):
    steps = [step("batcher", {"in": "X"}, "a"), step("ints", "a", "b"), step("gone", "b", "y")]
    findings = ensemble(*steps, ends=ENDS + "max_batch_size: 8\n")
    assert [finding.code for finding in findings] == [
        "ensemble_wiring",
        "ensemble_batch",
        "ensemble_wiring",
        "dtype_mismatch",
        "step_missing",
    ]


def test_a_tensor_that_nothing_reads_is_only_a_warning(ensemble):
    (finding,) = ensemble(step("plain", "X", "Y"), step("free", "X", "spare"))
    assert (finding.severity, finding.context["tensor"]) == ("warning", "spare")


def test_a_fault_in_a_step_is_not_the_ensembles_too(repository, ensemble):
    repository.add("plain", model().replace("input", "inptu"))
    (finding,) = ensemble(step("plain", "X", "Y"))
    assert finding.context["model"] == "plain"


def test_a_nested_ensemble_streams_if_its_step_does(ensemble):
    ensemble(step("words", "X", "Y"), name="inner")
    steps = [step("inner", {"X": "X"}, {"Y": "a"}), step("tokens", "X", "b"), join("a", "b")]
    assert [finding.code for finding in ensemble(*steps)] == ["ensemble_streams"]


def test_ensembles_that_contain_each_other_are_reported_once(ensemble):
    ensemble(step("e", {"X": "X"}, {"Y": "Y"}), name="inner")
    (finding,) = ensemble(step("inner", {"X": "X"}, {"Y": "Y"}))
    assert "`inner` -> `e` -> `inner`" in finding.message


def test_nodes_keep_the_configs_order_and_versions(repository, ensemble):
    ensemble(step("plain", "a", "Y"), step("free", "X", "a", "model_version: 1"))
    survey = repository.survey()
    nodes = nodes_of(survey.models["e"], survey.steps["e"])
    assert survey.models["e"].versions == [1]
    assert [(node.position, node.version, node.input_map) for node in nodes] == [
        (0, "", {"IN": "a"}),
        (1, "1", {"IN": "X"}),
    ]


def test_drawing_is_in_running_order_and_marks_streams(repository, ensemble):
    ensemble(join("a", "X"), step("words", "X", "a"))
    survey = repository.survey()
    assert list(draw_ensemble(survey.models["e"], survey.steps["e"])) == [
        "ensemble e",
        "  request",
        "      -> X  FP32 [4]",
        "  [2] words  (streams)",
        "      <- X (as IN)   FP32 [4]  from the request",
        "      => a (as OUT)  FP32 [4]",
        "  [1] join  (runs for each response of [2] words)",
        "      <- a (as LEFT)   FP32 [4]  from [2] words",
        "      <- X (as RIGHT)  FP32 [4]  from the request",
        "      -> Y (as OUT)    FP32 [4]",
        "  responses (a stream)",
        "      <- Y  FP32 [4]  from [1] join",
    ]
