"""A vLLM model that cannot load says why."""

import importlib.util

import pytest

from clearspan_engines.vllm.explain import failed_load, printed_cause
from harness.fake_worker import FakeWorker

from .support import TEXT_MODEL, downloaded, serving, vllm_model, vllm_python


def failures(directory, models):
    """The error finding of each model."""
    with serving(directory, models, ["--exit-on-error=false"]) as (server, failed):
        assert set(failed) == {model.name for model in models}
        errors = [finding for finding in server.findings() if finding["severity"] == "error"]
        return {finding["context"]["model"]: finding for finding in errors}


def test_faults_in_the_files_are_found_before_vllm_is_imported(tmp_path):
    def model(name, arguments, config=""):
        return vllm_model(name, arguments, config, environment=None)

    found = failures(
        tmp_path,
        [
            model("comma", '{\n"model": "x",\n}'),
            model("list", "[]"),
            model("nameless", {"dtype": "float16"}),
            model("no_adapters", {"model": "x", "enable_lora": "True"}),
            model("batched", {"model": "x"}, "max_batch_size: 4"),
        ],
    )

    assert {name: finding["code"] for name, finding in found.items()} == {
        "comma": "file_invalid",
        "list": "file_invalid",
        "nameless": "config_invalid",
        "no_adapters": "file_missing",
        "batched": "config_invalid",
    }
    assert found["comma"]["context"]["where"].endswith(("model.json:2", "model.json:3"))
    assert "multi_lora.json" in found["no_adapters"]["message"]


def test_without_vllm_the_error_has_the_install_command(tmp_path):
    if importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is installed")
    model = vllm_model("llm", TEXT_MODEL, environment=None)
    model.config = None  # model.json is enough to tell the backend

    assert "pip install '.[vllm]'" in failures(tmp_path, [model])["llm"]["message"]


def test_vllms_own_refusals_arrive_with_their_cause(tmp_path):
    vllm_python()
    found = failures(
        tmp_path,
        [
            vllm_model("typo", downloaded(TEXT_MODEL) | {"max_model_length": 64}),
            vllm_model("dtype", downloaded(TEXT_MODEL) | {"dtype": "float7"}),
            # This one fails in the child process, which tells its parent only that it did.
            vllm_model("memory", downloaded(TEXT_MODEL) | {"kv_cache_memory_bytes": 1 << 50}),
        ],
    )

    assert found["typo"]["hint"] == "did you mean `max_model_len`?"
    assert "float7" in found["dtype"]["message"] or "dtype" in found["dtype"]["message"]
    assert "`dtype`" in found["dtype"]["hint"]
    assert "memory" in found["memory"]["message"].partition("vLLM raised")[2].lower()
    assert "root cause" not in found["memory"]["message"]
    assert "kv_cache_memory_bytes" in found["memory"]["hint"]


def test_the_cause_is_the_last_exception_that_does_not_point_elsewhere():
    prefix = "(Worker_TP0 pid=7) ERROR 12-25 08:00:00 [multiproc_executor.py:597] "
    output = (
        f"{prefix}Traceback (most recent call last):\n"
        f"{prefix}    except ValueError: pass\n"
        f"{prefix}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
        "(EngineCore pid=5) Exception: WorkerProc failed. See stack trace for root cause.\n"
    )

    assert (
        printed_cause(output) == "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    )
    assert printed_cause("WARNING nothing is wrong") == ""


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("out of resource: shared memory, Required: 81920, Hardware limit: 65536", "on-chip"),
        ("Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
    ],
)
def test_a_gpus_shared_memory_is_not_taken_for_the_containers(cause, advice):
    assert advice in failed_load(FakeWorker().reporter, RuntimeError(cause), "", "").hint
