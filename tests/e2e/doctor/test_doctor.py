"""`clearspan doctor` on a sound machine, and on machines that are broken in one way each."""

import dataclasses
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from clearspan.doctor.ports import check_ports
from clearspan.doctor.tiny_models import python_models
from clearspan.doctor.trials import run_trial
from clearspan.repository.gpus import find_gpus
from harness import TIMEOUT, Server, wait_until
from harness.gpus import fake_gpus, fake_uuid, need_gpu
from harness.launch import HOST, free_port, isolated_environment

from .support import NO_GPU, checks_of, command, doctor, statuses, with_modules

NO_VLLM = "import sys; sys.modules['vllm'] = None"
# This claims to be the CUDA 13 build, but like the real one without cuDNN, it runs on the CPU.
CLAIMS_CUDA_13 = """
import onnxruntime
onnxruntime.cuda_version = "13.0"
onnxruntime.preload_dlls = lambda: print("\\x1b[1;31mlibcudnn.so.9: no such file\\x1b[m")
onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
"""
CLAIMS_CPU = """
import onnxruntime
onnxruntime.get_available_providers = lambda: ["CPUExecutionProvider"]
"""
HANGS_IN_A_WORKER = """
import sys, threading
__version__, get_available_providers = "1.0", list
if not sys.argv[0].endswith("prepare.py"):
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_gpus(tmp_path_factory.mktemp("fake"))


def test_a_machine_with_no_gpu_and_no_vllm_passes(tmp_path):
    pytest.importorskip("torch")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    # The settings of a live server must not reach the private ones.
    env = NO_GPU | {"TMPDIR": str(scratch), "CLEARSPAN_API_KEY": "for-the-live-server"}

    checks = checks_of(tmp_path, env=env | with_modules(tmp_path, sitecustomize=NO_VLLM))

    assert statuses(checks, "engines") == {
        "Python on CPU": "ok",
        "onnxruntime": "ok",
        "ONNX Runtime on CPU": "ok",
        "torch": "ok",
        "PyTorch .pt on CPU": "ok",
        "PyTorch .pt2 on CPU": "ok",
        "vllm": "skipped",
    }
    assert statuses(checks, "devices") == {"driver": "skipped"}
    assert {"Python", "open files", "CPU", "memory", "/dev/shm", "ui port"} <= set(checks)
    assert "failed" not in {check["status"] for check in checks.values()}
    assert list(scratch.glob("clearspan-*")) == []


def test_a_busy_port_and_broken_libraries_fail_alone_in_a_report_with_no_secrets(tmp_path):
    raises = "import os; raise OSError('\\x1b[2J ' + os.environ['HF_TOKEN'])"
    crashes = "import ctypes; ctypes.string_at(0)"
    env = with_modules(tmp_path, onnxruntime=crashes, torch=raises, sitecustomize=NO_VLLM)
    env |= NO_GPU | {"HF_TOKEN": "hf_0123456789", "OTHER": "not-for-the-report"}
    with socket.create_server((HOST, 0)) as busy:
        port = busy.getsockname()[1]
        done = doctor(tmp_path, f"--grpc-port={port}", env=env)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    holder = f"`{psutil.Process().name()}` (process {os.getpid()})"

    assert (done.returncode, done.stderr) == (1, "")
    assert f"FAILED grpc port {port} is in use by {holder}" in lines
    assert "choose another with --grpc-port" in done.stdout
    assert "FAILED onnxruntime importing it crashed Python (Segmentation fault)" in lines
    assert r"FAILED torch importing it failed: OSError: \x1b[2J <redacted>" in lines
    assert "ok Python on CPU the answer matches numpy's" in lines
    assert lines[-1].startswith("3 failed")
    assert not any(text in done.stdout for text in ("hf_0123", "not-for-the-report", "\x1b"))


def test_the_ports_of_a_running_server_are_no_fault(tmp_path):
    console_port = free_port()
    flags = ["--frontends=1", "--ui", f"--ui-port={console_port}"]
    with Server(tmp_path, [], flags) as server:
        ports = {name: int(address.split(":")[1]) for name, address in server.address.items()}
        results = list(check_ports(HOST, ports | {"ui": console_port}))

    assert [result.status for result in results] == ["ok"] * 4
    assert all("is served by clearspan" in result.message for result in results)


def test_an_import_that_hangs_does_not_stop_the_rest(tmp_path):
    env = with_modules(tmp_path, torch="import signal; signal.pause()", sitecustomize=NO_VLLM)
    flags = "--engine=torch", "--engine=vllm", "--timeout-secs=3"

    checks = checks_of(tmp_path, *flags, env=NO_GPU | env)

    assert checks["torch"]["message"] == "importing it took over 3 s (--timeout-secs)"
    assert statuses(checks, "engines") == {"torch": "failed", "vllm": "skipped"}


def test_a_load_that_hangs_is_given_up(tmp_path):
    model = dataclasses.replace(python_models()[0], content=b"import time; time.sleep(3600)")
    before = set(psutil.Process().children(recursive=True))

    result = run_trial(model, None, tmp_path, limit_secs=2)

    assert (result.status, result.message) == ("failed", "it did not load within 2 s")
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_worker_that_dies_on_the_request_is_explained(tmp_path):
    code = b"import os\nclass TritonPythonModel:\n  def execute(self, requests): os.abort()"
    model = dataclasses.replace(python_models()[0], content=code)

    result = run_trial(model, None, tmp_path, TIMEOUT)

    assert result.status == "failed"
    assert result.message.startswith("worker_crashed: ")
    assert "SIGABRT" in result.message


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = with_modules(tmp_path, onnxruntime=HANGS_IN_A_WORKER) | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        command("--engine=onnx"),
        env=isolated_environment(tmp_path) | NO_GPU | env,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:

        def server_and_workers():
            family = psutil.Process(process.pid).children(recursive=True)
            return len(family) > 1 and family

        family = wait_until(server_and_workers, "a worker has started")
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=TIMEOUT)

    assert process.returncode != 0
    assert b"Traceback" not in errors
    wait_until(lambda: not any(map(is_running, family)), "its children have ended")
    assert list(scratch.glob("clearspan-*")) == []


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_gpu_is_tried_and_a_cpu_build_only_warns(driver, tmp_path):
    env = driver | with_modules(tmp_path, sitecustomize=CLAIMS_CPU)

    checks = checks_of(tmp_path, "--engine=python", "--engine=onnx", env=env)

    assert "supports CUDA 13.0" in checks["driver"]["message"]
    assert checks["GPU 1"]["message"] == (
        f"Fake GPU, 16 GiB, compute capability 8.6, UUID {fake_uuid('b')}"
    )
    assert statuses(checks, "engines") == {
        "Python on CPU": "ok",
        "Python on GPU 0": "ok",
        "Python on GPU 1": "ok",
        "onnxruntime": "warning",
        "ONNX Runtime on CPU": "ok",
        "onnxruntime on GPUs": "skipped",
    }
    assert "onnx-gpu" in checks["onnxruntime"]["hint"]


def test_a_wrong_answer_and_a_fall_back_to_the_cpu_fail_on_that_gpu(driver, tmp_path):
    env = driver | with_modules(tmp_path, sitecustomize=CLAIMS_CUDA_13)
    env |= {"CUDA_VISIBLE_DEVICES": "1", "FAKE_FAULT": "memory"}

    checks = checks_of(tmp_path, "--engine=python", "--engine=onnx", env=env)

    failed = {name for name, check in checks.items() if check["status"] == "failed"}
    assert failed == {"Python on GPU 0", "ONNX Runtime on GPU 0"}
    assert checks["Python on GPU 0"]["message"].startswith("wrong answer: ")
    assert checks["ONNX Runtime on GPU 0"]["message"].startswith("cpu_fallback: ")
    assert "libcudnn.so.9: no such file" in checks["ONNX Runtime on GPU 0"]["log"]


def test_a_cuda_13_build_needs_driver_580(driver, tmp_path):
    env = driver | with_modules(tmp_path, sitecustomize=CLAIMS_CUDA_13) | {"FAKE_CUDA": "12080"}

    checks = checks_of(tmp_path, "--engine=onnx", env=env)

    assert checks["onnxruntime"]["status"] == "failed"
    assert "needs driver 580 or later; this one supports CUDA 12.8" in str(checks["onnxruntime"])
    assert checks["ONNX Runtime on CPU"]["status"] == "ok"


def test_a_broken_driver_fails_but_the_cpu_is_still_tried(driver, tmp_path):
    checks = checks_of(tmp_path, "--engine=python", env=driver | {"FAKE_FAULT": "803"})

    assert checks["driver"]["status"] == "failed"
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in checks["driver"]["message"]
    assert statuses(checks, "engines") == {"Python on CPU": "ok"}


@pytest.mark.parametrize(
    "flag", ["--http-port=70000", "--engine=tensorrt", f"--llm-env={Path(__file__).parent}"]
)
def test_a_wrong_flag_is_named(tmp_path, flag):
    done = doctor(tmp_path, flag)

    assert (done.returncode, done.stdout) == (2, "")
    assert flag.partition("=")[0] in done.stderr


@pytest.mark.gpu
def test_every_installed_engine_passes_on_every_real_gpu(tmp_path):
    need_gpu()

    checks = checks_of(tmp_path, env={})

    assert [check for check in checks.values() if check["status"] == "failed"] == []
    libraries = {"onnxruntime": "ONNX Runtime", "torch": "PyTorch .pt2", "vllm": "vLLM"}
    models = [model for library, model in libraries.items() if checks[library]["status"] == "ok"]
    for gpu in range(find_gpus().visible):
        for model in ("Python", *models):
            assert checks[f"{model} on GPU {gpu}"]["status"] == "ok"
