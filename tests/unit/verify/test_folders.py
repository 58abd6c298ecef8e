"""What `--candidate` names, and which files each side then serves."""

from pathlib import Path

import pytest

from clearspan.replay.errors import ReplayError
from clearspan.verify.folders import (
    ModelFolders,
    lay_over,
    named_version,
    staged,
    with_earlier_version,
)
from clearspan.verify.targets import FolderTarget, ServerTarget, VersionTarget, parse_target
from harness import NUMBERS, ensemble, scale, step

PIPELINE = ["chain", "double"]


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("2", VersionTarget("m", 2)),
        ("pooling=10", VersionTarget("pooling", 10)),
        (".", FolderTarget(Path())),
        ("triton:8000", ServerTarget("http://triton:8000")),
        ("https://host/prefix/", ServerTarget("https://host/prefix")),
        ("grpc://[::1]:8001", ServerTarget("grpc://[::1]:8001")),
    ],
)
def test_targets(text, target):
    assert parse_target(text, "m") == target


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "does not exist"),
        ("pooling:2", "MODEL=2"),
        (__file__, "is a file"),
        ("s3://bucket/models", "is not an address"),
        ("http://host:port", "is not an address"),
        ("http://me:secret@host", "cannot hold a user"),
    ],
)
def test_bad_targets(text, complaint):
    with pytest.raises(ReplayError, match=complaint) as caught:
        parse_target(text, "m")
    assert "secret" not in str(caught.value)


@pytest.fixture
def present(tmp_path):
    policy = "version_policy { specific { versions: 1 } }"
    scale("double", 2, policy, versions=(1, 2)).write(tmp_path / "live")
    chain = ensemble("chain", NUMBERS, step("double", {"IN": "IN"}, {"OUT": "OUT"}, version=1))
    chain.write(tmp_path / "live")
    return ModelFolders("present", {name: tmp_path / "live" / name for name in PIPELINE})


def test_a_repository_may_hold_only_what_changes(present, tmp_path):
    scale("double", 3).write(tmp_path / "new")

    folders = lay_over(present, FolderTarget(tmp_path / "new"), PIPELINE)

    assert folders.directories == present.directories | {"double": tmp_path / "new/double"}
    assert folders.borrowed == ["chain"]


def test_a_renamed_copy_is_served_under_its_originals_name(present, tmp_path):
    scale("double_v2", 3).write(tmp_path)

    with staged(lay_over(present, FolderTarget(tmp_path / "double_v2"), PIPELINE)) as repository:
        config = (repository / "double/config.pbtxt").read_text()

    assert 'name: "double"\n' in config and 'string_value: "3"' in config


def test_code_beside_the_models_or_their_repository_stays_in_reach(present, tmp_path):
    for file in ("live/shared.py", "project.py"):
        (tmp_path / file).write_text(file)

    with staged(present) as repository:
        assert (repository / "shared.py").read_text() == "live/shared.py"
        assert (repository.parent / "project.py").read_text() == "project.py"
    assert (tmp_path / "project.py").exists()


def test_a_folder_that_could_replace_any_model_is_refused(present, tmp_path):
    scale("other", 3).write(tmp_path)

    with pytest.raises(ReplayError, match="name of the model that it is to replace"):
        lay_over(present, FolderTarget(tmp_path / "other"), PIPELINE)


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_version_is_served_whatever_the_configs_ask_for(present, by_folder):
    folder = present.directories["double"]
    before = (folder / "config.pbtxt").read_text()
    target = FolderTarget(folder / "2") if by_folder else VersionTarget("double", 2)

    with staged(lay_over(present, target, PIPELINE)) as repository:
        assert sorted(p.name for p in (repository / "double").iterdir()) == ["2", "config.pbtxt"]
        assert "version_policy" not in (repository / "double/config.pbtxt").read_text()
        assert "model_version: -1" in (repository / "chain/config.pbtxt").read_text()
    assert (folder / "config.pbtxt").read_text() == before


def test_a_versions_folder_names_that_version(present, tmp_path):
    inside, outside = present.directories["double"] / "2", tmp_path / "double/2"

    assert named_version(present, FolderTarget(inside)) == VersionTarget("double", 2)
    assert named_version(present, FolderTarget(outside)) is None


def test_a_version_that_only_a_step_has_is_suggested(present):
    with pytest.raises(ReplayError, match="write double=2"):
        lay_over(present, VersionTarget("chain", 2), PIPELINE)


def test_a_version_is_never_compared_with_itself(present):
    at_two = lay_over(present, VersionTarget("double", 2), PIPELINE)

    assert with_earlier_version(present, "double", 2) is present
    assert with_earlier_version(at_two, "double", 2).served_versions("double") == [1]
    with pytest.raises(ReplayError, match="Version 1 is the present one"):
        with_earlier_version(present, "double", 1)
