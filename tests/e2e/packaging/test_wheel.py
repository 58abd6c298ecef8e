"""The wheel holds all that the program needs."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness.demo import ANY_PORTS, run
from harness.needs import ROOT


def test_the_wheel_alone_runs_the_demo(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in ("gateway", "engines"):
        shutil.copytree(ROOT / folder, source / folder, ignore=leftovers)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    python = [sys.executable, "-m"]
    subprocess.run([*python, "build", "--wheel", "--outdir", tmp_path, source], check=True)
    shutil.rmtree(source)
    subprocess.run([*python, "venv", "--without-pip", venv], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install = ["--python", venv / "bin/python", "install", "--no-deps", "--no-index", wheel]
    subprocess.run([*python, "pip", *install], check=True)
    # This lends it our dependencies, but not the .pth files among them that lead to the checkout.
    (packages,) = venv.glob("lib/*/site-packages")
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    found = run(
        [venv / "bin/python", "-c", "import clearspan; print(clearspan.__file__)"], tmp_path
    )
    assert found.stdout.startswith(str(venv))
    result = run([venv / "bin/clearspan", "demo", "--once", *ANY_PORTS], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
