"""`load_model` finds, checks, initializes and finalizes a model as a server does."""

import pytest

from clearspan.testing import FindingError, load_model
from harness.model_folders import answering
from harness.repository import NUMBERS, ensemble, param, step

DOUBLE = answering("reply(2 * x)")
WARM_UP = """model_warmup { name: "zeros" batch_size: 1 count: 2
    inputs { key: "IN" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""


def failure_of(folder, **options):
    with pytest.raises(FindingError) as caught, load_model(folder, **options):
        pass
    return caught.value


def test_any_path_into_a_model_loads_the_version_that_it_names(write, monkeypatch):
    folder = write(DOUBLE)
    (folder / "2").mkdir()
    (folder / "2/model.py").write_text((folder / "1/model.py").read_text().replace("2 *", "3 *"))
    monkeypatch.chdir(folder)

    def answer(path, **options):
        with load_model(path, **options) as model:
            return model.name, model.version, model.infer({"IN": [1]})["OUT"].item()

    assert answer(str(folder)) == answer(".") == answer("config.pbtxt") == ("m", "2", 3)
    assert answer("1") == answer(folder / "1/model.py") == answer(".", version=1) == ("m", "1", 2)
    assert not list(folder.rglob("__pycache__"))


def test_a_wrong_argument_is_explained(write):
    folder = write(DOUBLE, name="double")
    steps = step("double", {"IN": "IN"}, {"OUT": "OUT"})
    ensemble("pipeline", NUMBERS, steps).write(folder.parent)

    for path, options, problem in [
        (folder.with_name("doubel"), {}, "did you mean `double`"),
        (folder.parent, {}, "holds the models `double`, `pipeline`"),
        (folder.with_name("pipeline"), {}, "an ensemble.*serve_repository"),
        (folder, {"version": 3}, "no version 3; it has `1`"),
        (folder, {"allow": ["nan_outputs"]}, "did you mean `nan_output`"),
        (folder, {"models": {"other": {}}}, "must be a function"),
    ]:
        with pytest.raises(Exception, match=problem), load_model(path, **options):
            pass


def test_a_fault_in_the_config_is_raised_with_its_line(write):
    error = failure_of(write(DOUBLE, NUMBERS + "max_batch_sise: 4"), allow=["config_syntax"])

    assert error.code == "config_syntax" and "m/config.pbtxt:4" in str(error)


def test_a_missing_gpu_is_listed_but_fails_no_test(write, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    with load_model(write(DOUBLE, NUMBERS + "instance_group { kind: KIND_GPU }")) as model:
        assert [finding.code for finding in model.findings] == ["gpu_missing"]


def test_a_python_environment_that_has_not_been_built_is_not_missed(write):
    config = NUMBERS + param("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/env.tar.gz")

    with load_model(write(DOUBLE, config)) as model:
        assert model.findings == []


def test_parameters_reach_initialize_and_fill_a_placeholder(write):
    methods = """
        def initialize(self, args):
            self.by = int(json.loads(args["model_config"])["parameters"]["by"]["string_value"])
    """
    folder = write(methods + answering("reply(self.by * x)"), NUMBERS + param("by", "${BY}"))

    assert failure_of(folder).code == "config_template"
    with load_model(folder, parameters={"by": 5}) as model:
        assert model.infer({"IN": [2]})["OUT"].tolist() == [10]


def test_a_model_may_complete_its_own_config(write):
    methods = """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "IN", "data_type": "TYPE_INT32", "dims": [1]})
            config.add_output({"name": "OUT", "data_type": "TYPE_INT32", "dims": [1]})
            config.set_max_batch_size(4)
            return config
    """
    with load_model(write(methods + DOUBLE, None)) as model:
        assert model.config["max_batch_size"] == 4
        assert model.infer({"IN": [[1], [2]]})["OUT"].tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("hook", "code"), [("initialize", "load_failed"), ("finalize", "finalize_failed")]
)
def test_an_exception_in_a_hook_fails_the_test(write, hook, code):
    error = failure_of(write(f"\n        def {hook}(self, *_): {{}}['weights']" + DOUBLE))

    assert error.code == code and "KeyError: 'weights'" in str(error)


def test_finalize_runs_even_if_the_test_fails(write):
    methods = "\n        def finalize(self): pb_utils.Logger.log_warn('bye')"

    with pytest.raises(ZeroDivisionError), load_model(write(methods + DOUBLE)) as model:
        _ = 1 / 0

    assert [(line, line.level) for line in model.logs] == [("bye", "warning")]
    with pytest.raises(RuntimeError, match="unloaded"):
        model.infer({"IN": [1]})


def test_warm_up_runs_and_its_failure_fails_the_load(write):
    logging = write(answering("pb_utils.Logger.log(x) or reply(x)"), NUMBERS + WARM_UP)
    dividing = write(answering("reply([1 // int(x[0])])"), NUMBERS + WARM_UP, name="n")

    with load_model(logging) as model:
        assert model.logs == ["[0]", "[0]"]
    assert "warm-up `zeros` failed" in str(failure_of(dividing))
