"""Names, paths, archives and offsets that a client or a model gives cannot lead out of place."""

import asyncio
import io
import json
import tarfile
import tempfile
import uuid
from pathlib import Path

import pytest

from clearspan.frontends.shared_memory import SharedMemoryRegions
from clearspan.workers.environment import Environments
from clearspan_engines.findings.finding import Fault
from harness import probe, rejected

MODELS = [probe("inside")]
FLAGS = ["--model-control-mode=explicit", "--load-model=*"]
CONFIG = json.dumps({"backend": "python"})


def test_a_name_does_not_reach_a_model_beside_the_repository(server, grpc_client):
    probe("outside").write(server.directory)
    for name in (
        "../outside",
        str(server.directory / "outside"),
        "inside/../../outside",
        "..",
        ".",
    ):
        with rejected("NOT_FOUND"):
            grpc_client.raw.load_model(name)
    assert server.http.post("/v2/repository/models/..%2Foutside/load").status_code == 404


@pytest.mark.parametrize("way", ["../" * 20 + "{}", "{}", "1/../../../../../../..{}", "/{}"])
def test_an_upload_stays_in_its_folder(grpc_client, tmp_path, way):
    target = way.format(tmp_path / "escaped")
    for name, path in (("upload", target), (target, "1/model.py")):
        with rejected("INVALID_ARGUMENT", naming="not a plain name"):
            grpc_client.raw.load_model(name, config=CONFIG, files={f"file:{path}": b"x"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("way", ["../" * 20 + "{}", "{}"])
def test_a_sent_config_cannot_name_a_file_outside_the_model(grpc_client, tmp_path, way):
    (tmp_path / "private").write_text("raise SystemExit\n")
    target = way.format(tmp_path / "private")
    config = grpc_client.server.http.get("/v2/models/inside/config").json()
    labelled = [config["output"][0] | {"label_filename": target}]
    for change in ({"default_model_filename": target}, {"output": labelled}):
        with rejected(naming="outside"):
            grpc_client.raw.load_model("inside", config=json.dumps(config | change))


@pytest.mark.parametrize("kind", ["dots", "symlink", "hardlink"])
def test_an_environment_archive_stays_in_its_folder(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    victim = tmp_path / "victim"
    victim.write_text("untouched")
    with tarfile.open(tmp_path / "env.tar", "w") as archive:
        file = tarfile.TarInfo("../../victim" if kind == "dots" else "link")
        if kind != "dots":
            link = tarfile.TarInfo("link")
            link.type = tarfile.SYMTYPE if kind == "symlink" else tarfile.LNKTYPE
            link.linkname = "../../victim"
            archive.addfile(link)
        file.size = 3
        archive.addfile(file, io.BytesIO(b"bad"))
    environments = Environments()
    with pytest.raises(ValueError, match="outside the destination"):
        asyncio.run(environments.interpreter(str(tmp_path / "env.tar"), tmp_path))
    environments.close()
    assert victim.read_text() == "untouched"


@pytest.fixture
def shared():
    path = Path(f"/dev/shm/clearspan-test-{uuid.uuid4().hex}")
    yield path
    path.unlink(missing_ok=True)


def test_a_tensor_stays_in_its_region(shared):
    shared.write_bytes(b"ABCDEFGH")
    regions = SharedMemoryRegions(is_allowed=True)
    regions.register("r", shared.name, 2, 4)

    def window(offset, size):
        place = {"shared_memory_offset": offset, "shared_memory_byte_size": size}
        return regions.find_slice("T", {"shared_memory_region": "r", **place})

    assert window(1, 3).read() == b"DEF"
    for offset, size in [(-1, 2), (1, 4), (5, 0), (4, -2), (2**64 - 1, 2), (0.5, 1), (0, None)]:
        with pytest.raises(Fault, match="which has 4"):
            window(offset, size)
    with pytest.raises(Fault, match="was given 2"):
        window(2, 2).write(b"xyz")
    assert shared.read_bytes() == b"ABCDEFGH"


def test_a_key_stays_in_dev_shm(shared, tmp_path):
    (tmp_path / "private").write_bytes(b"1234")
    shared.symlink_to(tmp_path / "private")
    for key in (shared.name, f"../..{tmp_path}/private", f"{tmp_path}/private", ".."):
        with pytest.raises(Fault):
            SharedMemoryRegions(is_allowed=True).register("r", key, 0, 4)


def test_shared_memory_can_be_switched_off(shared):
    shared.write_bytes(b"1234")
    with pytest.raises(Fault, match="--allow-client-shm"):
        SharedMemoryRegions(is_allowed=False).register("r", shared.name, 0, 4)
