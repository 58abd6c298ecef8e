"""How the doctor judges limits, builds, ports and answers, and what it keeps out of its report."""

import math
import socket

import numpy as np
import onnx
import psutil
import pytest
from onnx.reference import ReferenceEvaluator

from clearspan.doctor import devices, host, tiny_models
from clearspan.doctor.devices import check_build, check_driver
from clearspan.doctor.libraries import Library
from clearspan.doctor.ports import check_ports
from clearspan.doctor.scrubbing import scrub
from clearspan.repository.gpus import NO_GPUS, Gpus

GIB = 1 << 30


def test_only_limits_that_would_hurt_warn(tmp_path):
    fine = [
        host.check_open_files(1024, 524288),
        host.check_cpu(64, 1),
        host.check_cpu(1, math.inf),
        host.check_memory(8 * GIB, 4 * GIB, GIB),
        host.check_dev_shm(tmp_path, has_vllm=False),
    ]
    tight = [
        host.check_open_files(1024, 1024),
        host.check_cpu(64, 0.25),
        host.check_memory(8 * GIB, 4 * GIB, GIB // 4),
        host.check_memory(8 * GIB, GIB // 4, math.inf),
        host.check_dev_shm(tmp_path / "absent", has_vllm=False),
    ]
    assert {(result.status, result.hint) for result in fine} == {("ok", "")}
    assert all(result.status == "warning" and result.hint for result in tight)


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max\n", "pod/memory.max": "4096\n"}, 4096),
        ("5:memory:/box", {"memory/memory.limit_in_bytes": "8192\n"}, 8192),
        ("0::/", {"memory.max": "max\n"}, math.inf),
    ],
)
def test_the_memory_limit_is_the_lowest_of_the_cgroups(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.memory_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("built_for", "gpus", "status"),
    [
        ("13.0", Gpus(1, cuda_version=12090), "failed"),
        ("14.0", Gpus(1, cuda_version=13010), "failed"),
        ("13.2", Gpus(1, cuda_version=13000), "ok"),
        ("12.8", Gpus(1, cuda_version=13000), "ok"),
        ("(version unknown)", Gpus(1, cuda_version=12000), "ok"),
        ("13.0", NO_GPUS, "ok"),
        ("", NO_GPUS, "ok"),
        ("", Gpus(1, cuda_version=13000), "warning"),
    ],
)
def test_a_build_needs_a_driver_for_its_major_version_of_cuda(built_for, gpus, status):
    assert check_build(Library("torch", "2.9", built_for), gpus).status == status


def test_a_driver_that_only_finds_no_device_is_not_a_failure():
    (result,) = check_driver(Gpus(0, "CUDA lists no device", "check `--gpus`"))
    assert (result.status, result.hint) == ("warning", "check `--gpus`")


@pytest.mark.parametrize("kind", ["x86_64 Kernel Module", "Open Kernel Module for x86_64"])
def test_the_drivers_version_is_the_kernel_modules(tmp_path, monkeypatch, kind):
    file = tmp_path / "version"
    file.write_text(f"NVRM version: NVIDIA UNIX {kind}  580.65.06  Sun\nGCC version: 12.2.0\n")
    monkeypatch.setattr(devices, "_KERNEL_MODULE", file)
    (result,) = check_driver(Gpus(0, "mismatch", cuda_version=12080, is_broken=True))
    assert result.message == "version 580.65.06; supports CUDA 12.8; mismatch"


def test_a_port_cannot_serve_twice_unless_the_system_chooses_it():
    with socket.socket() as reserved:  # A socket that does not listen leaves its port free.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        results = list(check_ports("127.0.0.1", {"http": port, "grpc": port, "a": 0, "b": 0}))
    assert [result.status for result in results] == ["ok", "failed", "ok", "ok"]
    assert results[1].message == f"{port} is the http port too"


def test_a_busy_port_fails_only_if_it_is_needed_and_known_to_be_anothers(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:

        def status(service):
            (result,) = check_ports("127.0.0.1", {service: busy.getsockname()[1]})
            assert f"--{service}-port" in result.hint
            return result.status

        assert (status("http"), status("ui")) == ("failed", "warning")
        monkeypatch.setattr(psutil, "net_connections", lambda kind: [])
        assert status("http") == "warning"


def test_a_malformed_address_is_a_failure_and_not_a_crash():
    (result,) = check_ports("a..b", {"http": 0})
    assert (result.status, "--address" in result.hint) == ("failed", True)


def test_the_onnx_file_is_valid_and_gives_the_expected_answer():
    (model,) = tiny_models.onnx_models()
    graph = onnx.load_from_string(model.content)
    onnx.checker.check_model(graph, full_check=True)
    (result,) = ReferenceEvaluator(graph).run(None, model.inputs)
    np.testing.assert_array_equal(result, tiny_models.expected_result())


@pytest.mark.parametrize(("error", "passes"), [(0.5, True), (1, False), (np.nan, False)])
def test_rounding_is_forgiven_but_one_wrong_value_is_not(error, passes):
    result = tiny_models.expected_result().astype(np.float32)
    result[0, 3, 5, 4] += error
    verdict = tiny_models.judge_array({"result": result})
    assert verdict == "" if passes else verdict.startswith("1 of 120 values differ")


def test_a_missing_output_and_wrong_text_are_wrong_answers():
    assert "no `result`" in tiny_models.judge_array({})
    assert "`! !`" in tiny_models.judge_text({"text_output": np.array([b"! !"], object)})
    assert tiny_models.judge_text({"text_output": np.array([b" d e f g"], object)}) == ""


def test_secrets_logins_and_the_home_folder_are_scrubbed():
    environment = {
        "HOME": "/home/kim",
        "AWS_SECRET_ACCESS_KEY": "abcdefgh1234",
        "TOKENIZERS_PARALLELISM": "false",
    }
    text = "abcdefgh1234 false redis://me:p@ss@db/0 /home/kim/venv /home/kimber /mnt/home/kim"
    assert scrub(text, environment) == (
        "<redacted> false redis://<redacted>@db/0 ~/venv /home/kimber /mnt/home/kim"
    )
