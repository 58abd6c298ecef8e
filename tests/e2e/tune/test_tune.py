"""`clearspan tune`, on the captures of one server. The gains here are far larger than any noise."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

from harness import (
    DECOUPLED,
    TIMEOUT,
    Model,
    Server,
    Stream,
    ensemble,
    inp,
    json_tensor,
    out,
    param,
    python_model,
    step,
    wait_until,
)
from harness.launch import CLEARSPAN

TENSORS = inp("X", "FP32", [1]) + out("Y", "FP32", [1])
# A batch takes 20 ms, whatever its size. ANSWER is given `x`, and `batch`, which has every `x`.
SOURCE = """
import time

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.02)
        batch = [pb_utils.get_input_tensor_by_name(each, "X").as_numpy() for each in requests]
        assert min(x.min() for x in batch) >= 0, "negative"
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", ANSWER)]) for x in batch]
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        call = pb_utils.InferenceRequest(
            model_name="callee", inputs=request.inputs(), requested_output_names=["Y"]
        )
        return [call.exec()]
"""
COUNTER = """
import time

class TritonPythonModel:
    count = 0

    def execute(self, requests):
        time.sleep(0.02)
        self.count += 1
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([self.count]))])]
"""
RUNNING_SUM_STREAM = """
import time

class TritonPythonModel:
    sums = {}

    def execute(self, requests):
        time.sleep(0.01)
        for request in requests:
            id, x = request.correlation_id(), request.inputs()[0].as_numpy()
            is_start = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            self.sums[id] = x + (0 if is_start else self.sums.get(id, 0))
            sender = request.get_response_sender()
            for _ in range(2):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.sums[id])]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
PROD = f'\ufeff# Ours.\nbackend: "python"\n{TENSORS}instance_group [\n\t{{ count: 1 }} # few\n]'
QUICK = ("--concurrency=4", "--budget=54s")


def sleeper(name, config="max_batch_size: 4\n", answer="x + 1", **options):
    return python_model(name, TENSORS + config, SOURCE.replace("ANSWER", answer), **options)


MODELS = [
    sleeper("plain", "", files={"configs/prod.pbtxt": PROD.replace("\n", "\r\n")}),
    sleeper("mixer", answer="x - np.mean(batch, dtype=np.float32)"),
    sleeper("good", "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 9000 }"),
    sleeper("callee", "response_cache { enable: true }"),
    python_model("caller", TENSORS, CALLER),
    ensemble("chain", TENSORS, step("caller", {"X": "X"}, {"Y": "Y"})),
    python_model(
        "sums", f"{TENSORS}{DECOUPLED}max_batch_size: 1 sequence_batching {{ }}", RUNNING_SUM_STREAM
    ),
    sleeper("noisy", answer="x + np.float32(np.random.rand())"),
    python_model("counter", TENSORS, COUNTER),
    sleeper("failing"),
    sleeper("uncaptured"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("tune") / "my service"
    flags = ["--capture=all", "--model-config-name=prod", "--cache-config=local,size=1048576"]
    with Server(home, MODELS, flags) as server:
        sends = {name: [-1, *range(6)] for name in ("plain", "mixer", "good", "noisy")}
        sends |= {"chain": range(6), "counter": range(6), "failing": [-1]}
        for model, values in sends.items():
            for value in values:
                shape = (1,) if model in ("plain", "chain", "counter") else (1, 1)
                x = np.full(shape, value, np.float32)
                server.http.post(
                    f"/v2/models/{model}/infer", json={"inputs": [json_tensor("X", x)]}
                )
        with Stream(server) as stream:
            for id in range(1, 5):
                for position in range(3):
                    # The last sequence is left open.
                    flags = {
                        "sequence_start": not position,
                        "sequence_end": position == 2 and id < 4,
                    }
                    x = np.full((1, 1), id, np.float32)
                    stream.send("sums", {"X": x}, parameters={"sequence_id": id} | flags)
            stream.finish()
        wait_until(
            lambda: len(server.debug("captures", model="sums")["captures"]) == 12, "captured"
        )
        yield server


@pytest.fixture
def copy(server, tmp_path):
    return shutil.copytree(server.repository, tmp_path / "models")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start(server, temporary, *arguments, **options):
    temporary.mkdir(exist_ok=True)
    command = [CLEARSPAN, "tune", *arguments, f"--url=http://{server.address['http']}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        command, env=server.env | {"TMPDIR": str(temporary)}, **pipes, **options
    )


def tune(server, tmp_path, *arguments, status=0, **options):
    """Run the command, and check that it leaves no temporary file."""
    with start(server, tmp_path / "tmp", *arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=90)
        finally:
            process.kill()
    assert process.returncode == status, stderr.decode()
    assert b"Traceback" not in stderr
    assert not list((tmp_path / "tmp").iterdir())
    return json.loads(stdout) if "--json" in arguments else (stdout, stderr.decode())


def changes(result):
    return {(each["model"], each["setting"]): each["after"] for each in result["changes"]}


def test_the_printed_diff_patches_the_config_in_use_and_no_file_changes(server, copy, tmp_path):
    before = files_in(server.repository)

    stdout, stderr = tune(server, tmp_path, "--model=plain", "--max-instances=2", *QUICK)

    page = stdout.decode()
    assert page.startswith("Faster")
    assert "4 clients, sending 6 captured requests" in page
    assert "left out 1 captured case that failed" in page
    assert "a higher --max-instances may gain more for `plain`" in page
    assert "Trying plain: instances 1 to 2" in stderr
    assert files_in(server.repository) == before
    subprocess.run(["git", "apply"], cwd=copy, input=stdout, check=True)
    expected = PROD.replace("count: 1", "count: 2").replace("\n", "\r\n")
    assert (copy / "plain/configs/prod.pbtxt").read_bytes() == expected.encode()


def test_a_model_that_mixes_a_batchs_rows_gets_instances_instead(server, copy, tmp_path):
    flags = ("--model=mixer", "--max-instances=2", "--model-repository=models", "--apply", "--json")

    result = tune(server, tmp_path, *flags, *QUICK, cwd=tmp_path)

    assert changes(result) == {("mixer", "instances"): 2}
    assert any("dynamic_batching is not safe for `mixer`" in note for note in result["notes"])
    assert result["diff"].startswith("--- a/models/mixer/config.pbtxt\n")
    assert result["speedup"] == pytest.approx(
        result["after"]["rate"] / result["before"]["rate"], 0.01
    )
    assert result["applied"]
    assert (copy / "mixer/config.pbtxt").read_text().endswith("instance_group { count: 2 }\n")


def test_a_callee_and_its_caller_are_tuned_together_without_the_cache(server, tmp_path):
    result = tune(server, tmp_path, "--model=chain", "--max-instances=2", "--json", *QUICK)

    assert changes(result) == {("caller", "instances"): 2, ("callee", "instances"): 2}
    assert result["bottleneck"]["model"] == "callee"
    assert result["before"]["rate"] <= 55  # Each request really took the callee's 20 ms.


def test_streamed_sequences_get_more_slots(server, tmp_path):
    result = tune(server, tmp_path, "--model=sums", "--max-instances=1", "--json", *QUICK)

    assert changes(result) == {("sums", "max_batch_size"): 4}
    assert result["verify"] == {"compared": 12, "different": 0}


@pytest.mark.slow
def test_random_outputs_are_no_reason_to_refuse_a_change(server, tmp_path):
    result = tune(server, tmp_path, "--model=noisy", "--max-instances=1", "--json", *QUICK)

    assert changes(result)["noisy", "dynamic_batching"]
    assert any("vary from run to run (`Y`)" in note for note in result["notes"])


def test_a_model_that_remembers_earlier_requests_gets_no_more_instances(server, tmp_path):
    result = tune(server, tmp_path, "--model=counter", "--json", *QUICK)

    assert result["outcome"] == "nothing_better"
    assert any("depend on earlier requests" in note for note in result["notes"])


def test_a_well_configured_model_is_left_alone(server, tmp_path):
    result = tune(server, tmp_path, "--model=good", "--max-instances=2", "--json", *QUICK)

    assert (result["outcome"], result["speedup"], result["diff"]) == ("nothing_better", 1.0, "")


def test_a_budget_that_ends_during_the_start_is_kept(server, copy, tmp_path):
    (copy / "good/1/model.py").write_text("import time\ntime.sleep(3600)\n")

    flags = ("--model=good", "--budget=3", f"--model-repository={copy}", "--json")
    result = tune(server, tmp_path, *flags)

    assert (result["outcome"], result["complete"], result["diff"]) == ("out_of_time", False, "")


def test_ctrl_c_leaves_no_process_and_no_folder(server, tmp_path):
    with start(server, tmp_path / "tmp", "--model=mixer", *QUICK) as process:
        try:
            assert any(line.startswith(b"Measuring") for line in process.stderr)
            children = psutil.Process(process.pid).children(recursive=True)
            os.kill(process.pid, signal.SIGINT)
            stdout, stderr = process.communicate(timeout=TIMEOUT)
        finally:
            process.kill()

    assert (process.returncode, stdout, stderr.splitlines()[-1]) == (130, b"", b"Stopped.")
    assert b"Traceback" not in stderr
    assert children
    assert not psutil.wait_procs(children, TIMEOUT)[1]
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--model=uncaptured"], 1, "No requests to `uncaptured` were captured"),
        (["--model=failing"], 1, "no captured request succeeds"),
        (["--model=good", "--model-repository=/"], 1, "Model `good` is not at /good"),
        (["--model=good", "--server-flag=--exit-timeout-secs=soon"], 1, "--exit-timeout-secs"),
        (["--model=good", "--server-flag=--cache-config=local,size=9"], 1, "Leave out"),
        (["--model=good", "--budget=soon"], 2, "not a duration"),
    ],
)
def test_what_cannot_be_tuned_gets_a_sentence(server, tmp_path, flags, status, words):
    assert words in tune(server, tmp_path, *flags, status=status)[1]


def test_a_remote_step_gets_no_load_unless_that_is_allowed(server, copy, tmp_path):
    config = f'backend: "remote"\n{TENSORS}{param("endpoint", server.address["grpc"])}'
    Model("callee", None, config, verbatim=True).write(copy)

    _, stderr = tune(server, tmp_path, "--model=chain", f"--model-repository={copy}", status=1)

    assert "--allow-remote" in stderr
