"""An engine that dies or hangs is replaced, and leaves nothing behind."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from harness import Stream, wait_until

from .support import (
    PROMPT,
    START_SECS,
    TEXT_MODEL,
    downloaded,
    engine_spans,
    greedy,
    inputs,
    serving,
    vllm_metric,
    vllm_model,
    vllm_python,
    write_adapter,
)


def generating_engine(server):
    """vLLM's process that is at work, and its worker with all that the worker has started."""
    everyone = psutil.Process(server.process.pid).children(recursive=True)
    cores = [process for process in everyone if "EngineCore" in " ".join(process.cmdline())]
    core = max(cores, key=lambda process: process.cpu_percent(0.5))
    return core, [core.parent(), *core.parent().children(recursive=True)]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ask(server, **more):
    body = {"text_input": PROMPT, "parameters": greedy(1, **more)}
    return server.http.post("/v2/models/llm/generate", json=body, timeout=START_SECS).json()


def test_a_killed_engine_recovers_and_leaves_no_process(server, stream):
    stream.send("llm", inputs(PROMPT, greedy(480, ignore_eos=True), "stream"))
    stream.read()
    core, family = generating_engine(server)

    core.kill()

    error = stream.read_to_final()[-1].error
    assert "the vLLM engine of model `llm` was killed by SIGKILL" in error
    wait_until(lambda: all(map(is_gone, family)), "the worker and all its children are gone")
    wait_until(lambda: not server.model_ready("llm"), "the model is being restarted")
    assert ask(server)["text_output"] == f"{PROMPT} Paris"  # it waits for the new engine
    (finding,) = server.findings("worker_crashed")
    assert finding["context"]["signal"] == "SIGKILL"


@pytest.mark.slow
def test_a_hung_engine_is_replaced_once_its_client_gives_up(tmp_path):
    vllm_python()
    flags = ["--stall-secs=5", "--abandon-secs=5"]
    with serving(tmp_path, [vllm_model("llm", downloaded(TEXT_MODEL))], flags) as (server, failed):
        assert failed == {}
        with Stream(server) as stream:
            stream.send("llm", inputs(PROMPT, greedy(480, ignore_eos=True), "stream"), id="stuck")
            stream.read()
            core, family = generating_engine(server)
            core.send_signal(signal.SIGSTOP)
            stalls = wait_until(lambda: server.trace("stuck")["findings"], "the stall is reported")
            assert "has finished no step for 5 s" in stalls[0]["message"]
        wait_until(lambda: all(map(is_gone, family)), "the worker and all its children are gone")

        wait_until(lambda: server.findings("worker_hung"), "the replacement is explained")
        assert ask(server)["text_output"] == f"{PROMPT} Paris"
        family = psutil.Process(server.process.pid).children(recursive=True)
    wait_until(lambda: all(map(is_gone, family)), "stopping the server has left nothing")


@pytest.mark.slow
def test_an_engine_at_its_limits_says_what_went_wrong(tmp_path):
    """It has room for two requests, five blocks of KV cache and one adapter."""
    vllm_python()
    adapters = {name: str(tmp_path / name) for name in ("first", "second")}
    for folder in adapters.values():
        write_adapter(Path(folder))
    block_bytes = 128 * 30 * 2 * 192 * 4  # tokens, layers, keys and values, their width, FP32
    tight = downloaded(TEXT_MODEL) | {"enable_lora": True, "max_loras": 1, "max_num_queued_reqs": 2}
    tight["kv_cache_memory_bytes"] = 5 * block_bytes
    model = vllm_model("llm", tight, files={"1/multi_lora.json": json.dumps(adapters)})
    with serving(tmp_path, [model]) as (server, failed):
        assert failed == {}
        with Stream(server) as stream:
            for word in ("one ", "two "):  # each fills two blocks, and then needs a third
                request = inputs(word * 240, greedy(40, ignore_eos=True), "stream")
                stream.send("llm", request, id=word.strip())
            while stream.read().id != "two":
                pass
            assert ask(server)["code"] == "queue_full"
            stream.finish()
        assert vllm_metric(server, "num_preemptions_total") >= 1
        assert (
            engine_spans(server, "two")["generate"]["attributes"]["clearspan.llm.preemptions"] >= 1
        )

        shutil.rmtree(adapters["first"])  # which `second` has pushed out of memory
        error = ask(server, lora_name="first")
        assert error["code"] == "worker_crashed"
        assert "died of LoRAAdapterNotFoundError" in error["error"]
        error = ask(server)  # the restart cannot load it either
        assert error["code"] == "model_unavailable"
        assert adapters["first"] in error["error"]
