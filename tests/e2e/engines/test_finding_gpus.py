"""How GPUs are found and matched to their metrics, against a stand-in for the driver."""

from pathlib import Path

import psutil
import pytest

from clearspan.repository import gpus
from harness import Server, scale
from harness.gpus import fake_gpus, fake_uuid, need_gpu

LONG_ENOUGH_SECS = 60


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_gpus(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def ask(driver, monkeypatch):
    def ask(limit_secs=LONG_ENOUGH_SECS, **variables):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in ({"LD_LIBRARY_PATH": driver["LD_LIBRARY_PATH"]} | variables).items():
            monkeypatch.setenv(name, value)
        return gpus.ask_cuda(limit_secs)

    return ask


@pytest.mark.parametrize(
    ("visible", "letters"),
    [
        (None, "abc"),
        ("", ""),
        ("-1", ""),
        ("2", "c"),
        ("0, 2", "ac"),
        ("2,0", "ca"),
        ("0,7,1", "a"),
        ("GPU-bbbb", "b"),
    ],
)
def test_the_devices_and_their_order_are_cudas(ask, visible, letters):
    found = ask(FAKE_GPUS="3", **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))

    assert (found.visible, found.problem) == (len(letters), "")
    assert [device.uuid for device in found.devices] == list(map(fake_uuid, letters))


def test_a_device_is_described(ask):
    found = ask(FAKE_CUDA="12080")

    assert found.devices[0] == gpus.CudaDevice("Fake GPU", fake_uuid("a"), 16 << 30, (8, 6))
    assert found.cuda_version == 12080


@pytest.mark.parametrize(
    ("fault", "words", "advice"),
    [
        ("803", "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"),
        ("34", "cuInit returned 34", "LD_LIBRARY_PATH"),
        ("999", "cuInit returned 999", "dmesg"),
        ("crash", "died (Segmentation fault)", "dmesg"),
    ],
)
def test_a_failing_driver_is_named(ask, fault, words, advice):
    found = ask(FAKE_FAULT=fault)

    assert (found.visible, found.is_broken) == (0, True)
    assert words in found.problem
    assert advice in found.hint


def test_a_list_that_names_no_device_is_quoted(ask):
    found = ask(CUDA_VISIBLE_DEVICES="7")

    assert (found.visible, found.is_broken) == (0, False)
    assert found.problem == (
        "cuInit returned CUDA_ERROR_NO_DEVICE (no CUDA-capable device is detected), "
        "with CUDA_VISIBLE_DEVICES=7"
    )


def test_a_driver_that_hangs_is_given_up_and_leaves_no_process(ask):
    before = set(psutil.Process().children())

    assert ask(0.5, FAKE_FAULT="hang").problem == "the CUDA driver gave no answer in 0.5 s"
    assert set(psutil.Process().children()) <= before


def test_a_damaged_library_is_a_problem(ask, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # This is what a container's failed mount leaves.

    assert "libcuda.so.1: file too short" in ask(LD_LIBRARY_PATH=str(tmp_path)).problem


def test_no_driver_is_a_problem_only_where_there_are_devices(monkeypatch, tmp_path):
    script = tmp_path / "query.py"
    script.write_text(gpus._QUERY_SCRIPT.read_text().replace('"libcuda', '"/absent/ libcuda'))
    monkeypatch.setattr(gpus, "_QUERY_SCRIPT", script)
    monkeypatch.setattr(gpus, "_DEVICE_NODES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    assert gpus.ask_cuda(LONG_ENOUGH_SECS) == gpus.NO_GPUS
    (tmp_path / "nvidia0").touch()
    assert "NVIDIA_DRIVER_CAPABILITIES" in gpus.ask_cuda(LONG_ENOUGH_SECS).hint


def test_mig_instances_are_devices_with_metrics_of_their_own(driver, tmp_path):
    env = driver | {"FAKE_GPUS": "3", "FAKE_MIG": "1", "CUDA_VISIBLE_DEVICES": "MIG-cc,MIG-bb"}
    with Server(tmp_path, [scale("m", 2)], ["--require-gpu"], env=env) as server:
        (group,) = server.http.get("/v2/models/m/config").json()["instance_group"]

        def metric(name, prefix, letter):
            return server.metric(f"nv_gpu_{name}", gpu_uuid=f"{prefix}-{fake_uuid(letter)}")

        assert (group["kind"], group["gpus"]) == ("KIND_GPU", [0, 1])
        assert metric("memory_used_bytes", "MIG", "b") == 2 << 30
        assert metric("memory_used_bytes", "MIG", "c") == 3 << 30
        assert metric("memory_used_bytes", "GPU", "a") is None
        assert server.metric("nv_gpu_power_usage") == metric("power_usage", "GPU", "f") == 70.5
        assert "libcuda" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.gpu
def test_nvml_knows_every_real_device_by_cudas_uuid(tmp_path):
    need_gpu()
    with Server(tmp_path, [scale("m", 2)]) as server:
        for device in gpus.find_gpus().devices:
            labels = (f"{prefix}-{device.uuid}" for prefix in ("GPU", "MIG"))
            assert any(server.metric("nv_gpu_memory_total_bytes", gpu_uuid=id) for id in labels)
