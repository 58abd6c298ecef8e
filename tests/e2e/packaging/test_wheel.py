"""An installed copy holds all that the program needs, whether from a wheel or from a git URL."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from harness import TIMEOUT
from harness.demo import run, running_demo
from harness.needs import ROOT, program

PYTHON = [sys.executable, "-m"]
# Each line that ends in a comment has the mistake that the comment names, and no other has one.
TYPED_MODEL = """\
import triton_python_backend_utils as pb_utils

async def respond(request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
    tensor = pb_utils.get_input_tensor_by_name(request, "IN")
    call = pb_utils.InferenceRequest(model_name="other", inputs=[tensor])
    for response in (call.exec(), await call.async_exec(), *call.exec(decoupled=True)):
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
    tensor.to_numpy()  # union-attr
    pb_utils.get_input_by_name(request, "IN")  # attr-defined
    pb_utils.InferenceResponse(tensor)  # arg-type
    return pb_utils.Tensor("OUT", tensor.as_numpy())  # return-value
"""
TYPED_TEST = """\
from clearspan.testing import load_model, serve_repository

with load_model("models/one") as model, serve_repository("models") as server:
    model.infer({"IN": [1]})["OUT"].tolist()
    server.infer("one")  # call-arg
    model.infer({"IN": [1]}).shape  # attr-defined
"""


def copy_source(source):
    leftovers = shutil.ignore_patterns("__pycache__")
    for folder in ("gateway", "engines"):
        shutil.copytree(ROOT / folder, source / folder, ignore=leftovers)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, source)


def as_wheel(source):
    subprocess.run([*PYTHON, "build", "--wheel", "--outdir", source / "dist", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    return ["--no-index", wheel]


def as_git_url(source):
    """A file that .gitignore matches is lost here, as it would be from the real repository."""
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        subprocess.run([*git, *arguments], cwd=source, check=True, capture_output=True)
    return [f"git+{source.as_uri()}"]


def as_editable(source):
    return ["--editable", source]


def install(package, directory):
    """Install a copy of the source into a new virtualenv, and return that one's `bin` folder."""
    source, venv = directory / "source", directory / "venv"
    copy_source(source)
    subprocess.run([*PYTHON, "venv", "--without-pip", venv], check=True)
    arguments = ["--python", venv / "bin/python", "install", "--no-deps", *package(source)]
    subprocess.run([*PYTHON, "pip", *arguments], check=True)
    if package is not as_editable:
        shutil.rmtree(source)
    # This lends it our dependencies, but not the .pth files among them that lead to the checkout.
    (packages,) = venv.glob("lib/*/site-packages")
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_demo_and_its_console(package, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    programs = install(package, tmp_path)
    monkeypatch.setenv("PATH", str(programs))  # So there is no Node, nor any other tool.
    found = run(["python", "-c", "import clearspan; print(clearspan.__file__)"], tmp_path)
    assert found.stdout.startswith(str(programs.parent))

    with (
        running_demo(tmp_path, "--deploy-after=0", command=[programs / "clearspan"]) as demo,
        httpx.Client(base_url=demo.console.base, timeout=TIMEOUT, trust_env=False) as client,
    ):
        (failed, *_) = demo.debug("traces", code="byte_size_mismatch")["traces"]
        page = client.get(demo.console.signed(f"/traces/{failed['span_id']}"))
        named = set(re.findall(r'<(?:link|script|img)\b[^>]*\b(?:href|src)="([^"]+)"', page.text))
        # A script may load others, which no page names.
        shipped = (ROOT / "gateway/clearspan/console/static").rglob("*.*")
        paths = named | {f"/static/{path.as_posix().rpartition('/static/')[2]}" for path in shipped}
        assert [path for path in paths if not path.startswith("/static/")] == []
        assets = {path: client.get(path) for path in paths}

    assert page.status_code == 200
    assert {Path(httpx.URL(path).path).suffix for path in named} >= {".css", ".js", ".svg"}
    assert {path: asset.status_code for path, asset in assets.items()} == dict.fromkeys(paths, 200)
    styles = Path("clearspan/render/html/styles")
    (installed,) = programs.parent.glob(f"lib/*/site-packages/{styles}")
    assert names_in(installed) == names_in(ROOT / "gateway" / styles)


@pytest.mark.parametrize("package", [as_wheel, as_editable])
def test_mypy_finds_the_types_of_pb_utils_which_python_cannot_import(package, tmp_path):
    python = install(package, tmp_path) / "python"
    project = tmp_path / "project"
    project.mkdir()
    # mypy takes each name of a module once, and every model is called `model`.
    files = {
        f"{m.parts[-3]}.py": m.read_text() for m in ROOT.glob("examples/*/models/*/1/model.py")
    }
    assert len(files) >= 6
    files |= {"typed_model.py": TYPED_MODEL, "typed_test.py": TYPED_TEST}
    for name, text in files.items():
        (project / name).write_text(text)

    options = ["--python-executable", python, "--check-untyped-defs", "--config-file="]
    checked = subprocess.run(
        [*PYTHON, "mypy", *options, *files], cwd=project, capture_output=True, text=True
    )
    imported = run([python, "-c", "import triton_python_backend_utils"], project)

    found = set(re.findall(r"^(\S+):(\d+): error: .*\[([\w-]+)\]$", checked.stdout, re.MULTILINE))
    assert found == {
        (name, str(number), line.partition("  # ")[2])
        for name in ("typed_model.py", "typed_test.py")
        for number, line in enumerate(files[name].splitlines(), 1)
        if "  # " in line
    }, checked.stdout + checked.stderr
    assert "ModuleNotFoundError" in imported.stderr
