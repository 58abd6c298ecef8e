"""What `clearspan check` finds in a model's Python files, its model.json and its labels."""

import pytest

from clearspan.repository.labels import read_labels

PYTHON = 'backend: "python" input { name: "IN" data_type: TYPE_FP32 dims: 1 }'
VLLM = 'backend: "vllm" instance_group { kind: KIND_MODEL }'
LABELLED = PYTHON + ' output { name: "OUT" data_type: TYPE_FP32 dims: 3 label_filename: "l.txt" }'
BROKEN = "x = 1\ndef twice(x) return\n"


def places(repository, config, files):
    repository.add("m", config, files)
    return [finding.context["where"] for finding in repository.survey().findings]


@pytest.mark.parametrize(
    ("statement", "broken", "others"),
    [
        ("import rates", "1/rates.py", {}),
        ("import rates", "rates.py", {}),
        ("from . import rates", "1/rates.py", {}),
        ("from .rates import twice", "1/rates.py", {}),
        ("from shop.rates import twice", "1/shop/rates.py", {}),
        ("from shop import rates", "1/shop/__init__.py", {"1/shop/rates.py": ""}),
        ("import shop", "1/shop/rates.py", {"1/shop/__init__.py": "from .rates import *"}),
        ("import first", "1/rates.py", {"1/first.py": "import model, first, rates"}),
        ("def execute():\n    import rates", "1/rates.py", {}),
        ("", "1/model/code.py", {"1/model/__init__.py": "from . import code"}),
    ],
)
def test_a_syntax_error_in_an_imported_file_is_found(repository, statement, broken, others):
    files = {"1/model.py": statement, broken: BROKEN, **others}
    assert places(repository, PYTHON, files) == [f"models/m/{broken}:2"]


@pytest.mark.parametrize(
    ("statement", "broken"),
    [
        ("import numpy", "1/old_script.py"),
        ("import json", "1/json.py"),
        ("try:\n    import old\nexcept (ImportError, SyntaxError):\n    pass", "1/old.py"),
        ("if __name__ == '__main__':\n    import train", "1/train.py"),
        ("if TYPE_CHECKING:\n    import stubs", "1/stubs.py"),
        ("from " + "." * 99 + " import rates", "1/rates.py"),
    ],
)
def test_a_broken_file_that_no_worker_would_run_is_no_fault(repository, statement, broken):
    assert places(repository, PYTHON, {"1/model.py": statement, broken: BROKEN}) == []


def test_a_package_needs_no_model_file_beside_it(repository):
    assert places(repository, PYTHON, {"1/model/__init__.py": ""}) == []


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("", "model.json:1"),
        ('{"model": "x"\n"y": 1}', "model.json:2"),
        ("[]", "model.json"),
        ('{"modle": "x"}', "model.json"),
        ('{"model": "x", "enable_lora": "true"}', "multi_lora.json"),
    ],
)
def test_a_fault_in_model_json_is_found(repository, text, place):
    assert places(repository, VLLM, {"1/model.json": text}) == [f"models/m/1/{place}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_model_json_may_be_saved_by_any_editor(repository, encoding):
    assert places(repository, VLLM, {"1/model.json": '{"model": "é"}\r\n'.encode(encoding)}) == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_labels_that_are_not_utf8_get_a_warning_that_names_the_file(repository, encoding):
    source = repository.read(LABELLED, {"1/model.py": "", "l.txt": "café\r\n".encode(encoding)})

    (finding,) = source.findings
    assert finding.severity == "warning"
    assert "models/m/l.txt, is not UTF-8 at line 1" in finding.message


@pytest.mark.parametrize("text", ["café\n\na\u2028b", "\ufeffcafé\r\n\r\na\u2028b\r\n"])
def test_each_line_of_a_utf8_file_is_one_label(repository, text):
    source = repository.read(LABELLED, {"1/model.py": "", "l.txt": text})

    assert source.findings == []
    assert read_labels(source, source.config) == {"OUT": ["café", "", "a\u2028b"]}
