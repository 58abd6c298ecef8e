"""The pack for hosts with no network follows pyproject.toml, and keeps to its size."""

import io
import random
import runpy
import tarfile
import zipfile
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.needs import ROOT

offline = SimpleNamespace(**runpy.run_path(str(ROOT / ".ci/offline.py")))
PYPROJECT = (ROOT / "pyproject.toml").read_text()
CONTENT = random.Random(0).randbytes(10_000)


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


@pytest.fixture
def wheel(tmp_path):
    file = tmp_path / "large-1.0-py3-none-any.whl"
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        member = zipfile.ZipInfo("large/tool")
        member.external_attr = 0o755 << 16
        archive.writestr(member, CONTENT)
    return file


def test_a_new_dependency_is_packed_and_onnx_runtime_is_not():
    edited = PYPROJECT.replace("\ndependencies = [", '\ndependencies = ["newcomer>=1",')

    packed = names(offline.requirements(edited))

    assert {"newcomer", "numpy", "obstore", "grpcio-reflection", "pytest"} <= packed
    assert "onnxruntime" not in packed


def test_each_requirement_has_its_version_in_the_constraints():
    lines = (ROOT / "constraints.txt").read_text().splitlines()

    assert names(offline.requirements(PYPROJECT)) <= names(x for x in lines if x[:1].isalnum())


def test_a_packed_wheel_keeps_its_files_and_their_modes(wheel, tmp_path):
    offline.write_pack([wheel], tmp_path / "new/pack", 20_000)

    with tarfile.open(tmp_path / "new/pack") as pack:
        unpacked = zipfile.ZipFile(io.BytesIO(pack.extractfile(wheel.name).read()))
    assert unpacked.read("large/tool") == CONTENT
    assert unpacked.getinfo("large/tool").external_attr >> 16 == 0o755


def test_a_pack_over_the_limit_fails_and_is_not_written(wheel, tmp_path):
    with pytest.raises(SystemExit, match=r"must be under .* its largest wheels are large$"):
        offline.write_pack([wheel], tmp_path / "pack", 10_000)

    assert not (tmp_path / "pack").exists()
