"""Triton's accelerator settings become options that ONNX Runtime's Python binding takes."""

import pytest
from msgspec.structs import replace

from clearspan_engines.findings.finding import Fault
from clearspan_engines.onnx.hints import refuses_option
from clearspan_engines.onnx.options import shrunk_arenas
from clearspan_engines.onnx.providers import CUDA, TENSORRT, wanted_providers
from clearspan_engines.sdk.tensor_engine import TensorEngine
from clearspan_engines.worker.context import WorkerContext
from harness.fake_worker import FakeLink, FakeWorker

# These are the keys that Triton's ONNX backend parses as booleans, less the one for CUDA graphs.
TRITONS_SWITCHES = [
    "int8_use_native_calibration_table", "trt_build_heuristics_enable",
    "trt_context_memory_sharing_enable", "trt_detailed_build_log", "trt_dla_enable",
    "trt_dump_ep_context_model", "trt_dump_subgraphs", "trt_engine_cache_enable",
    "trt_force_sequential_engine_build", "trt_force_timing_cache", "trt_layer_norm_fp32_fallback",
    "trt_sparsity_enable", "trt_timing_cache_enable",
]  # fmt: skip


def translate(accelerator, given, parameters=None, kind="GPU"):
    """Return an accelerator's options on GPU 1, without the device, and the warnings."""
    accelerators = {"gpu_execution_accelerator": [{"name": accelerator, "parameters": given}]}
    config = {
        "default_model_filename": "model.onnx",
        "input": [],
        "parameters": {key: {"string_value": text} for key, text in (parameters or {}).items()},
        "optimization": {"execution_accelerators": accelerators},
    }
    link = FakeLink()
    load = replace(FakeWorker().reporter.load, config=config, device_kind=kind, device_id=1)
    providers = wanted_providers(TensorEngine(WorkerContext(link, load, None)))
    options = providers.get(TENSORRT if accelerator == "tensorrt" else CUDA, {"device_id": "1"})
    assert options.pop("device_id") == "1"
    return options, [frame.finding for frame in link.frames]


@pytest.mark.parametrize("key", TRITONS_SWITCHES)
def test_each_spelling_of_a_tensorrt_switch_becomes_true_or_false(key):
    name = key if key.startswith("trt_") else f"trt_{key}"
    for expected, spellings in (("True", "1 true True ON"), ("False", "0 false FALSE off")):
        for text in spellings.split():
            assert translate("tensorrt", {key: text}) == ({name: expected}, [])


@pytest.mark.parametrize("mode", ["FP16", "BF16", "INT8"])
def test_a_precision_turns_on_its_switch(mode):
    expected = {f"trt_{mode.lower()}_enable": "True"}
    assert translate("tensorrt", {"precision_mode": mode}) == (expected, [])


def test_numbers_and_paths_are_not_taken_for_switches():
    given = {"trt_auxiliary_streams": "-1", "trt_dla_core": "0", "trt_engine_cache_path": "1"}
    assert translate("tensorrt", given | {"precision_mode": "FP32"}) == (given, [])


def test_an_empty_value_and_the_configs_own_device_are_left_out():
    for accelerator in ("tensorrt", "cuda"):
        assert translate(accelerator, {"trt_engine_cache_path": "", "device_id": "0"}) == ({}, [])


def test_cudas_switches_become_digits_and_the_models_parameter_wins():
    given = {"use_tf32": "OFF", "use_ep_level_unified_stream": "on", "gpu_mem_limit": "1"}
    expected = {"use_tf32": "0", "use_ep_level_unified_stream": "1", "gpu_mem_limit": "2"}
    assert translate("cuda", given, {"gpu_mem_limit": "2"}) == (expected, [])


@pytest.mark.parametrize(
    ("accelerator", "key", "text", "hint"),
    [
        ("tensorrt", "precision_mode", "fp8", "one of FP32, FP16, BF16, INT8"),
        ("tensorrt", "trt_force_timing_cache", "yes", "true or false"),
        ("tensorrt", "max_workspace_size_bytes", "4GB", "a whole number"),
        ("tensorrt", "trt_min_subgraph_size", "9" * 12, "an integer"),
        ("cuda", "prefer_nhwc", "2", "true or false"),
    ],
)
def test_a_bad_value_fails_the_load_and_is_named(accelerator, key, text, hint):
    with pytest.raises(Fault) as caught:
        translate(accelerator, {key: text})
    assert f"`{key}` of its `{accelerator}` accelerator is `{text}`" in caught.value.finding.message
    assert caught.value.finding.hint == f"make it {hint}"


@pytest.mark.parametrize(
    ("accelerator", "key"),
    [
        ("tensorrt", "trt_cuda_graph_enable"),
        ("cuda", "enable_cuda_graph"),
        ("cuda", "user_compute_stream"),
    ],
)
def test_an_option_that_cannot_work_is_withheld_with_a_warning_if_it_is_on(accelerator, key):
    options, (warning,) = translate(accelerator, {key: "1"})

    assert (options, warning.code, warning.context["field"]) == ({}, "setting_ignored", key)
    assert translate(accelerator, {key: "0"}) == ({}, [])
    assert translate(accelerator, {key: "1"}, kind="CPU") == ({}, [])


@pytest.mark.parametrize(
    ("text", "is_the_configs"),
    [
        ("Invalid TensorRT EP option: trt_fp61_enable", True),
        ('Unknown provider option: "use_tf23".', True),
        ('Failed to parse provider option "sdpa_kernel": Failed to parse value', True),
        ('Failed to parse provider option "device_id": CUDA failure 35', False),
        ("Please install TensorRT libraries as mentioned in the GPU requirements page", False),
    ],
)
def test_a_refused_option_is_told_from_a_fault_of_the_machine(text, is_the_configs):
    assert refuses_option(text) == is_the_configs


@pytest.mark.parametrize(
    ("listed", "gpu", "expected"),
    [
        ("cpu:0;gpu:0", 1, "cpu:0;gpu:1"),
        ("gpu:0;gpu:1", 0, "gpu:0"),
        ("cpu:0;gpu:0", None, "cpu:0"),
        ("", 0, ""),
    ],
)
def test_an_instance_shrinks_the_arena_of_its_own_gpu(listed, gpu, expected):
    assert shrunk_arenas(listed, gpu) == expected
