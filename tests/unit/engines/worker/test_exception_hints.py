"""A missing module, library or file gets a hint of its own, and other exceptions get none."""

import ctypes
import importlib
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from clearspan_engines.worker.file_hints import file_hint
from clearspan_engines.worker.import_hints import import_hint


@pytest.fixture
def load(tmp_path):
    own = ("1/model.py", "1/vocab.txt", "1/lib/helper.py", "1/libown.so", "labels.json")
    for name in (*own, "1/data/tokenizer_kit/vocab.json", "2/newer.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return SimpleNamespace(directory=str(tmp_path), label="models/m", version="1", config={})


def hint_for(error, load, is_loading=True):
    if callable(error):
        with pytest.raises(Exception) as caught:
            error()
        error = caught.value
    text = str(error)
    hint = import_hint(error, text, load, is_loading=is_loading)
    hint = hint or file_hint(error, text, load, is_loading=is_loading)
    assert load.directory not in (hint or "") and "secret" not in (hint or "")
    return hint


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (lambda: importlib.import_module("secret"), "install that package"),
        (lambda: importlib.import_module("helper"), "there is models/m/1/lib/helper.py"),
        (lambda: importlib.import_module("tokenizer_kit"), "install that package"),
        (lambda: importlib.import_module("numpy.secret"), "version of that package"),
        (lambda: exec("from numpy import secret"), "version of that package"),
        (ModuleNotFoundError("No module named 'sklearn'", name="sklearn"), "`scikit-learn`"),
        (lambda: ctypes.CDLL("libsecret9.so"), "LD_LIBRARY_PATH"),
        (lambda: ctypes.CDLL("libown.so"), "there is models/m/1/libown.so"),
        (ImportError("libGL.so.1: cannot open shared object file: No such file"), "`libgl1`"),
        (OSError("libcudnn.so.8: cannot open shared object file: No such file"), "CUDA libraries"),
        (ImportError("/x/_C.so: undefined symbol: _ZN3c10"), "another version"),
        (ImportError("/lib/libc.so.6: version `GLIBC_2.38' not found"), "newer glibc"),
        (ImportError("libstdc++.so.6: version `GLIBCXX_3.4.32' not found"), "newer libstdc++"),
        (ValueError("numpy.dtype size changed, may indicate binary"), "version of numpy"),
        (lambda: Path("vocab.txt").read_text(), 'get_model_dir(), "vocab.txt")'),
        (lambda: Path("/old/secret/labels.json").read_text(), '"../labels.json")'),
        (lambda: np.loadtxt("data/vocab.txt"), "working directory"),
        (ValueError("The provided filename vocab.txt does not exist"), "models/m/1/vocab.txt"),
        (lambda: Path("secret.bin").read_text(), "models/m/1 holds `data`"),
        (lambda: Path("newer.txt").read_text(), "models/m/1 holds `data`"),
        (lambda: Path("/secret/x.bin").read_text(), "mount it"),
        (lambda: Path("~/secret.bin").read_text(), "expanduser"),
        (lambda: subprocess.run(["secret-program"]), "install that program"),
    ],
)
def test_the_hint_fits_the_exception(load, error, advice):
    assert advice in hint_for(error, load)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("vocab.txt"),
        ValueError("token secret.x not found"),
        ValueError("undefined symbol in the formula"),
        PermissionError(13, "Permission denied", "vocab.txt"),
        ImportError("this model needs a licence"),
    ],
)
def test_an_exception_that_only_resembles_one_keeps_the_usual_hint(load, error):
    assert hint_for(error, load) is None


def test_a_folder_is_listed_during_the_load_but_not_for_a_request(load):
    read = Path(load.directory, "1/lib/absent/secret.bin").read_text

    assert "models/m/1/lib holds `helper.py`" in hint_for(read, load)
    assert "helper" not in hint_for(read, load, is_loading=False)


def test_a_model_with_its_own_environment_is_sent_there(load):
    load.config = {"parameters": {"EXECUTION_ENV_PATH": {}}}

    assert "EXECUTION_ENV_PATH" in hint_for(lambda: importlib.import_module("secret"), load)
