"""A missing file or environment is explained by what lies nearby, without the server's paths."""

import asyncio

import pytest

from clearspan.repository.model_source import ReadOptions
from clearspan.repository.reader import read_model
from clearspan.workers.environment import Environments, UnusableEnvironmentError

TENSORS = (
    'input { name: "X" data_type: TYPE_FP32 dims: 1 }\n'
    'output { name: "Y" data_type: TYPE_FP32 dims: 1 %s }\n'
)
PYTHON = 'backend: "python"\n' + TENSORS % ""
ONNX = 'backend: "onnxruntime"\n' + TENSORS % ""
LABELLED = 'backend: "python"\n' + TENSORS % 'label_filename: "labels.txt"'


def write(tmp_path, files):
    folder = tmp_path / "models" / "m"
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("config", "files", "advice"),
    [
        (PYTHON, ["1/src/model.py"], "move models/m/1/src/model.py into models/m/1"),
        (PYTHON, ["1/utils.py"], "models/m/1 holds `utils.py`"),
        (PYTHON, ["1/model.py", "2/notes"], "models/m/2 holds `notes`"),
        (PYTHON, ["1/notes", "env/site-packages/kit/model.py"], "models/m/1 holds `notes`"),
        (PYTHON, ["1/model.onnx"], "for the backend `onnxruntime`"),
        (PYTHON, ["latest/model.py"], "move models/m/latest/model.py"),
        (ONNX, ["1/resnet.onnx"], "the folder has `resnet.onnx`"),
        (ONNX, ["1/model.plan"], 'backend: "remote"'),
        (ONNX, ["1/model.safetensors"], "models/m/1 holds `model.safetensors`"),
        (LABELLED, ["1/model.py", "1/labels.txt"], "move models/m/1/labels.txt into models/m"),
        (LABELLED, ["1/model.py", "labels.csv"], "the folder has `labels.csv`"),
        ('backend: "tensorrt"', ["1/model.plan"], 'backend: "remote"'),
        ('backend: "dali"', ["1/model.dali"], 'backend: "remote"'),
    ],
)
def test_a_missing_file_or_engine_leads_somewhere(tmp_path, config, files, advice):
    folder = write(tmp_path, files)
    (folder / "config.pbtxt").write_text(config)

    (finding,) = read_model(folder, ReadOptions(), None).findings

    assert advice in finding.hint and str(tmp_path) not in finding.message + finding.hint


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("env.tar.gz", "working directory"),
        ("env.tar.gz", "write `$$TRITON_MODEL_DIRECTORY/env.tar.gz`"),
        ("/build/host/env.tar.gz", "write `$$TRITON_MODEL_DIRECTORY/env.tar.gz`"),
        ("$TRITON_MODEL_DIRECTORY/env.tar.gz", "spell the prefix"),
        ("~/other.tar.gz", "is expanded"),
        ("/absent/other.tar.gz", "holds `env.tar.gz`"),
        ("$$TRITON_MODEL_DIRECTORY/env.tar.gz", "that the file is whole"),
        ("$$TRITON_MODEL_DIRECTORY/envs", "one folder further down"),
        ("$$TRITON_MODEL_DIRECTORY/envs/a/bin/python", "without the /bin/python"),
    ],
)
def test_an_unusable_environment_says_how_its_path_was_read(tmp_path, setting, advice):
    folder, environments = write(tmp_path, ["env.tar.gz", "envs/a/bin/python"]), Environments()

    with pytest.raises(UnusableEnvironmentError) as caught:
        asyncio.run(environments.interpreter(setting, folder))
    environments.close()

    said = f"{caught.value} {caught.value.hint}"
    assert advice in said and str(tmp_path) not in said
