"""Reading one model's folder."""

import json

import pytest

from clearspan.repository.config.json_form import config_from_json, config_to_json
from clearspan.repository.gpus import Gpus
from clearspan.repository.layout import model_directories
from clearspan.repository.model_source import ReadOptions, signature_of
from clearspan.repository.reader import complete, duplicate_model, read_model
from clearspan_engines.findings.finding import Fault

TENSORS = """input { name: "IN" data_type: TYPE_STRING dims: [ 1 ] }
output {
  name: "OUT" data_type: TYPE_FP32
  dims: [ 2 ]
}
"""
PYTHON = 'backend: "python"\n'
SELF_DESCRIBING = {"1/model.py": "class TritonPythonModel:\n  def auto_complete_config(c): ...\n"}


def said(source):
    """The one finding, as its severity, its code and all its words."""
    (finding,) = source.findings
    return f"{finding.severity} {finding.code} {finding.message} {finding.hint}"


def test_defaults_are_those_of_triton(repository):
    source = repository.read(TENSORS + "max_batch_size: 4 dynamic_batching {}")
    config = config_to_json(source.config)
    assert (source.findings, source.engine, source.versions) == ([], "python", [1])
    assert (config["name"], config["backend"], config["platform"]) == ("m", "python", "")
    assert config["default_model_filename"] == "model.py"
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert [(g["kind"], g["count"]) for g in config["instance_group"]] == [("KIND_CPU", 1)]


def test_json_has_numbers_and_defaults_but_no_unused_scheduler(repository):
    config = config_to_json(repository.read(TENSORS + "sequence_batching {}").config)
    assert config["sequence_batching"]["max_sequence_idle_microseconds"] == 1_000_000
    assert (config["input"][0]["dims"], config["input"][0]["optional"]) == ([1], False)
    assert (config["parameters"], config["model_warmup"]) == ({}, [])
    assert not {"dynamic_batching", "ensemble_scheduling"} & config.keys()


def test_protobufs_own_json_is_read_too():
    config = config_from_json({"maxBatchSize": "4", "input": [{"dataType": "type_fp32"}]})
    assert (config.max_batch_size, config.input[0].data_type) == (4, 11)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], "not an object"),
        ({"input": {}}, "not a list"),
        ({"max_batch_size": 1.5}, "not an integer"),
        ({"max_batch_size": True}, "not an integer"),
        ({"max_batch_size": float("inf")}, "not an integer"),
        ({"name": "\ud800"}, "Unicode"),
        ({"input": [{"data_type": "FP32"}]}, "TYPE_FP32"),
        ({"bakend": "python"}, "did you mean `backend`"),
    ],
)
def test_bad_json_names_the_problem(document, words):
    with pytest.raises(Fault) as raised:
        config_from_json(document)
    assert words in raised.value.finding.message + raised.value.finding.hint


@pytest.mark.parametrize(
    ("config", "filename"),
    [
        (None, "model.onnx"),
        ('backend: "onnxruntime"', "model.onnx"),
        ('platform: "onnxruntime_onnx"', "model.onnx/model.onnx"),
        ('default_model_filename: "net.onnx"', "net.onnx"),
    ],
)
def test_backend_and_platform_imply_each_other(repository, config, filename):
    source = repository.read(config, {f"1/{filename}": "weights"})
    assert (source.findings, source.engine) == ([], "onnx")
    assert (source.config.backend, source.config.platform) == ("onnxruntime", "onnxruntime_onnx")


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy { all {} }", [0, 2, 10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { specific { versions: [ 0, 2 ] } }", [0, 2]),
    ],
)
def test_policy_chooses_among_plainly_numbered_folders(repository, policy, served):
    folders = ("0", "2", "10", "011", "notes", "\u0661\u0662")
    source = repository.read(TENSORS + policy, {"99": "", **{f"{f}/model.py": "" for f in folders}})
    assert (source.findings, source.versions) == ([], served)


def test_stray_folders_are_skipped_and_links_followed(repository):
    for name in (".ipynb_checkpoints", "__pycache__", "__MACOSX", "lost+found"):
        (repository.path / name).mkdir()
    (repository.path / "README.md").touch()
    (repository.path / "alias").symlink_to(repository.add("m", TENSORS))
    sources = [read_model(path, ReadOptions()) for path in model_directories(repository.path)]
    assert [(source.name, source.findings) for source in sources] == [("alias", []), ("m", [])]


def test_where_falls_back_to_the_enclosing_field_and_then_the_file(repository):
    source = repository.read(TENSORS + 'parameters {\n key: "k" }')
    assert source.where("output", 0, "dims") == "models/m/config.pbtxt:4"
    assert source.where("output", 0, "reshape") == "models/m/config.pbtxt:2"
    assert source.where("parameters", "k") == "models/m/config.pbtxt:6"
    assert source.where("max_batch_size") == source.where("output", 1) == "models/m/config.pbtxt"


def test_signature_has_protocol_types_and_the_batch_dimension(repository):
    config = TENSORS.replace("[ 1 ]", "[ 1 ] reshape { shape: [] }") + "max_batch_size: 2"
    signature = signature_of(repository.read(config), 1)
    spec = signature.inputs["IN"]
    assert (spec.datatype, spec.shape, spec.reshape) == ("BYTES", (-1, 1), (-1,))
    assert signature.outputs["OUT"].where == "models/m/config.pbtxt:2"


def test_syntax_finding_has_line_column_and_excerpt(repository):
    (finding,) = repository.read(TENSORS.replace("TYPE_FP32", "FP32")).findings
    assert (finding.code, finding.context["where"]) == ("config_syntax", "models/m/config.pbtxt:3")
    assert finding.source[finding.context["column"] - 1 :] == "FP32"


def test_a_slip_with_one_meaning_does_not_hide_other_faults(repository):
    source = repository.read(TENSORS.replace("TYPE_FP32", "FP32").replace("[ 2 ]", "[ 0 ]"))
    assert [finding.code for finding in source.findings] == ["config_syntax", "config_invalid"]


def parameter(value):
    return f'parameters {{ key: "target" value {{ string_value: "{value}" }} }}'


def control(body):
    return f'sequence_batching {{ control_input {{ name: "C" control {{ {body} }} }} }}'


def warmup(body):
    return f'model_warmup {{ batch_size: 1 inputs {{ key: "X" value {{ {body} }} }} }}'


def state(initial):
    common = 'input_name: "S" data_type: TYPE_INT32 dims: 2'
    return f'sequence_batching {{ state {{ {common} initial_state {{ name: "i" {initial} }} }} }}'


def tensor(body):
    return f'output {{ name: "X" data_type: TYPE_FP32 {body} }}'


PRIORITIES = "priority_levels: 2 default_priority_level: 1"
INTS = "data_type: TYPE_INT32 dims: 2"


@pytest.mark.parametrize(
    ("extra", "kind", "words"),
    [
        ("instance_group { count: ${n} }", "error config_template", "`instance_group.count`"),
        ("max_batch_size: $SIZE", "error config_template", "`$SIZE`"),
        ("max_batch_size: {{ size }}", "error config_template", "`{{ size }}`"),
        ('backend: "${engine}"', "error config_template", "`${engine}`"),
        ('name: "$NAME"', "error config_template", "`$NAME`"),
        (parameter("${root}/engine"), "warning config_template", "parameter `target`"),
        ('name: "other"', "error config_invalid", "`other`"),
        ('platform: "python"', "error config_invalid", 'backend: "python"'),
        ('platform: "ensemble"', "error config_invalid", "no steps"),
        ('backend: "onnx"', "error engine_unsupported", '"onnxruntime"'),
        ('platform: "tensorrt_plan"', "error engine_unsupported", "ONNX"),
        ("max_batch_size: -1", "error config_invalid", "-1"),
        (tensor(""), "error config_invalid", "no `dims`"),
        (tensor("dims: 0"), "error config_invalid", "[0]"),
        (tensor("dims: 6 reshape { shape: [ 2, 2 ] }"), "error config_invalid", "[2, 2]"),
        (tensor("dims: [ -1, 2 ] reshape { shape: [ 2, -1 ] }"), "error config_invalid", "[2, -1]"),
        (tensor("dims: 1 reshape {}"), "error config_invalid", "scalar"),
        (tensor('dims: 1 label_filename: "l.txt"'), "error file_missing", "models/m/l.txt"),
        (tensor('dims: 1 label_filename: "../../l.txt"'), "error config_invalid", "outside"),
        ("dynamic_batching { preferred_batch_size: 2 }", "error config_invalid", "above"),
        ("dynamic_batching { priority_levels: 2 }", "error config_invalid", "no default_prio"),
        (
            f"dynamic_batching {{ {PRIORITIES} priority_queue_policy {{ key: 3 }} }}",
            "error config_invalid",
            "level 3",
        ),
        (
            f"dynamic_batching {{ {PRIORITIES} preserve_ordering: true }}",
            "error config_invalid",
            "reorder",
        ),
        (control("fp32_false_true: 1"), "error config_invalid", "one false and one true"),
        (control("kind: CONTROL_SEQUENCE_CORRID"), "error config_invalid", "TYPE_UINT64"),
        ("sequence_batching {} response_cache { enable: true }", "error config_invalid", "caches"),
        (state("data_type: TYPE_INT32 dims: 3 zero_data: true"), "error config_invalid", "[3]"),
        ('sequence_batching { state { input_name: "S" } }', "warning config_invalid", "data_type"),
        (state(f'{INTS} data_file: "s"'), "error file_missing", "initial_state/s"),
        (warmup(INTS), "error config_invalid", "no data"),
        (warmup("data_type: TYPE_BOOL dims: -1 zero_data: true"), "error config_invalid", "[-1]"),
        (warmup(f'{INTS} input_data_file: "w"'), "error file_missing", "warmup/w"),
        ("batch_input {}", "warning setting_ignored", "batch_input"),
        ("instance_group { rate_limiter { priority: 1 } }", "warning setting_ignored", "rate_lim"),
        ('model_repository_agents { agents { name: "a" } }', "warning setting_ignored", "agent"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "error config_invalid", "KIND_CPU"),
        ("version_policy { specific { versions: 2 } }", "error version_missing", "[2]"),
        ("version_policy { specific { versions: [ 1, 2 ] } }", "warning version_missing", "[2]"),
        ("version_policy { latest {} }", "error version_missing", "serves none"),
    ],
)
def test_a_bad_setting_is_one_finding_on_its_line(repository, extra, kind, words):
    source = repository.read(TENSORS + extra)
    assert said(source).startswith(kind)
    assert words in said(source)
    (finding,) = source.findings
    assert (finding.context["where"], finding.source) == ("models/m/config.pbtxt:6", extra)


@pytest.mark.parametrize(
    "extra",
    [
        "dynamic_batching {}",
        "optimization { cuda { graphs: true } }",
        "instance_group { kind: KIND_MODEL }",
        "model_repository_agents {}",
        parameter("$$TRITON_MODEL_DIRECTORY/weights"),
        parameter("Answer ${question} for under $5"),
        tensor("dims: [ 2, 3, -1 ] reshape { shape: [ 6, -1 ] }"),
        state(f"{INTS} zero_data: true"),
    ],
)
def test_what_triton_runs_raises_no_alarm(repository, extra):
    assert repository.read(TENSORS + extra).findings == []


@pytest.mark.parametrize(
    ("config", "files", "kind", "words"),
    [
        (PYTHON, {"model.py": ""}, "error version_missing", "models/m/1/model.py"),
        (PYTHON, {"v1/model.py": ""}, "error version_missing", "rename `v1` to `1`"),
        (PYTHON, {"01/model.py": ""}, "error version_missing", "rename `01` to `1`"),
        (PYTHON, {"1/Model.py": ""}, "error file_missing", "`Model.py`"),
        (PYTHON, {"1/x": "", "model.py": ""}, "error file_missing", "move models/m/model.py"),
        ("", {"1/x": ""}, "error config_invalid", "names no backend"),
        ("", {"1/model.onnx": "version https://git-lfs"}, "error file_invalid", "git lfs pull"),
        ("", {"1/model.plan": ""}, "error engine_unsupported", "tensorrt"),
        (None, {"config.pbtxt.template": ""}, "error config_template", "config.pbtxt.template"),
        (None, {"config.pbtxt.txt": ""}, "error config_missing", "rename"),
        (None, {"config.pbtxt/x": ""}, "error file_invalid", "cannot be read"),
        (None, {"inner/config.pbtxt": ""}, "error config_missing", "use it as the repository"),
        (
            warmup(f'{INTS} input_data_file: "w"'),
            {"1/model.py": "", "warmup/w": "1234"},
            "error file_invalid",
            "has 4 bytes, but its type and dims need 8",
        ),
    ],
)
def test_a_misplaced_file_is_explained(repository, config, files, kind, words):
    source = repository.read(config, files)
    assert said(source).startswith(kind)
    assert words in said(source)


def test_broken_link_is_called_one(repository):
    directory = repository.add("m", PYTHON, {"1/x": ""})
    (directory / "1/model.py").symlink_to("gone.py")
    assert "broken link" in said(read_model(directory, ReadOptions()))


def test_gpu_model_runs_on_the_cpu_unless_a_gpu_is_required(repository):
    config = TENSORS + "instance_group { kind: KIND_GPU count: 3 gpus: 1 }"
    source = repository.read(config)
    (group,) = config_to_json(source.config)["instance_group"]
    assert said(source).startswith("warning gpu_missing")
    assert (group["kind"], group["count"], group["gpus"]) == ("KIND_CPU", 3, [])
    assert said(repository.read(config, require_gpu=True)).startswith("error gpu_missing")
    assert said(repository.read(config, gpus=Gpus(1))).startswith("error gpu_missing")
    assert repository.read(config, gpus=Gpus(2)).findings == []


@pytest.mark.parametrize(
    "group",
    [
        "",
        "instance_group { count: 2 }",
        "instance_group { kind: KIND_AUTO }",
        "instance_group { kind: KIND_MODEL }",
        "instance_group [{ kind: KIND_CPU }, { kind: KIND_AUTO }]",
    ],
)
def test_a_model_that_could_use_a_gpu_never_loses_an_expected_one_in_silence(repository, group):
    config, broken = TENSORS + group, Gpus(0, "the driver hung")

    assert repository.read(config).findings == []
    assert repository.read(config, gpus=Gpus(1), require_gpu=True).findings == []
    assert said(repository.read(config, require_gpu=True)).startswith("error gpu_missing")
    for required, severity in ((False, "warning"), (True, "error")):
        (finding,) = repository.read(config, gpus=broken, require_gpu=required).findings
        assert (finding.code, finding.severity) == ("gpu_missing", severity)
        assert "the driver hung" in finding.message


@pytest.mark.parametrize(
    "config",
    [
        'backend: "remote" parameters { key: "endpoint" value { string_value: "far:8001" } }',
        """platform: "ensemble" ensemble_scheduling { step { model_name: "a" model_version: -1
        input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "OUT" } } }""",
    ],
)
def test_a_model_with_no_workers_needs_no_gpu_even_if_gpus_are_required(repository, config):
    source = repository.read(TENSORS + config, {}, gpus=Gpus(0, "it hung"), require_gpu=True)
    assert source.findings == []


def test_a_cpu_model_needs_no_gpu_even_if_gpus_are_required(repository):
    config = TENSORS + "instance_group { kind: KIND_CPU }"
    assert repository.read(config, gpus=Gpus(0, "it hung"), require_gpu=True).findings == []


def test_a_model_uses_every_gpu_by_default(repository):
    (group,) = config_to_json(repository.read(TENSORS, gpus=Gpus(2)).config)["instance_group"]
    assert (group["kind"], group["gpus"]) == ("KIND_GPU", [0, 1])


def test_named_config_is_preferred_where_it_exists(repository):
    files = {"1/model.py": "", "configs/big.pbtxt": "max_batch_size: 64"}
    source = repository.read("max_batch_size: 1", files, config_name="big")
    assert source.config.max_batch_size == 64
    assert source.where("max_batch_size") == "models/m/configs/big.pbtxt:1"
    assert repository.read("max_batch_size: 1", files, config_name="x").config.max_batch_size == 1


def test_override_takes_the_place_of_the_file(repository):
    source = repository.read("not a config", override=json.dumps({"max_batch_size": 3}))
    assert (source.findings, source.config.max_batch_size, source.engine) == ([], 3, "python")


@pytest.mark.parametrize("override", ["", "max_batch_size: 3", "[" * 100_000, '{"nmae": 1}'])
def test_bad_override_is_a_finding(repository, override):
    assert said(repository.read(TENSORS, override=override)).startswith("error config_syntax")


def test_gaps_are_allowed_only_while_auto_complete_may_fill_them(repository):
    assert repository.read(None, SELF_DESCRIBING).findings == []
    assert repository.read(None, SELF_DESCRIBING, auto_complete=False).failed
    partial = 'input { name: "IN" }'
    assert repository.read(partial, SELF_DESCRIBING).findings == []
    assert (
        repository.read(partial, {"1/model.py": "from x import TritonPythonModel"}).findings == []
    )
    assert repository.read(partial).failed


def test_completed_config_gets_defaults_and_keeps_its_lines(repository):
    source = repository.read(TENSORS + parameter("${x}"), SELF_DESCRIBING)
    config = config_to_json(source.config) | {"max_batch_size": 4, "dynamic_batching": {}}
    config["output"].insert(0, {"name": "NEW", "data_type": "TYPE_BOOL", "dims": [1]})

    completed = complete(source, config)

    assert completed.findings == []
    assert list(completed.config.dynamic_batching.preferred_batch_size) == [4]
    assert [spec.where for spec in signature_of(completed, 1).outputs.values()] == [
        "models/m/config.pbtxt",
        "models/m/config.pbtxt:2",
    ]
    assert source.config.max_batch_size == 0


def test_completed_config_may_have_no_gaps(repository):
    source = repository.read('input { name: "IN" dims: 1 }', SELF_DESCRIBING)
    assert "no `data_type`" in said(complete(source, config_to_json(source.config)))


def test_duplicates_are_told_apart_when_repositories_share_a_name(tmp_path):
    finding = duplicate_model("m", [tmp_path / "a/models/m", tmp_path / "b/models/m"])
    assert "a/models/m" in finding.message
    assert "b/models/m" in finding.message
