"""The tiny model of each engine: its config and files, a request, and the right answer.

All but vLLM's compute relu(conv(image, kernel)) @ matrix, which on a GPU needs both cuDNN and
cuBLAS. The inputs are small integers, so that even TF32 comes close to the CPU's answer.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clearspan_engines.protocol.tensors import Array

from .onnx_file import onnx_file

_SHAPES = {"image": (1, 2, 8, 8), "kernel": (4, 2, 3, 3), "matrix": (6, 5)}
_RESULT_SHAPE = (1, 4, 6, 5)
# The right answer is all integers. Winograd's convolution in TF32, which cuDNN may choose, can be
# off by 0.5.
_TOLERANCE = 0.9
_PROMPT, _CONTINUATION = "a b c", "d e f g"


@dataclass(frozen=True)
class TinyModel:
    """`judge` says how a response's outputs differ from the right ones, or returns ""."""

    name: str
    config: str
    filename: str
    content: bytes
    inputs: Mapping[str, Array]
    judge: Callable[[Mapping[str, Array]], str]
    success: str = "the answer matches numpy's"
    gpu_caveat: str = ""
    streams: bool = False


def python_models() -> list[TinyModel]:
    code = (Path(__file__).with_name("models") / "numpy_model.py").read_bytes()
    caveat = "; the inputs went through the GPU's memory, but no kernel ran"
    return [_tensor_model("Python", "python", "model.py", code, caveat)]


def onnx_models() -> list[TinyModel]:
    content = onnx_file(_SHAPES, _RESULT_SHAPE)
    return [_tensor_model("ONNX Runtime", "onnxruntime", "model.onnx", content)]


def torch_models(folder: Path) -> list[TinyModel]:
    """Return a model for each of the two kinds of file that `prepare.py` has left in `folder`."""
    return [
        _tensor_model(f"PyTorch {file.suffix}", "pytorch", file.name, file.read_bytes())
        for file in (folder / "model.pt", folder / "model.pt2")
    ]


def vllm_models(folder: Path, environment: Path | None, on_gpu: bool) -> list[TinyModel]:
    """Return a model for the weights that `prepare.py` has left in `folder`."""
    config = 'backend: "vllm"\n'
    if environment:
        path = json.dumps(str(environment), ensure_ascii=False)
        config += f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: {path} }} }}\n'
    arguments = {
        "model": str(folder / "weights"),
        "dtype": "float16" if on_gpu else "float32",
        "max_model_len": 256,
        "max_num_seqs": 1,
        "enforce_eager": True,
        # These two limits keep vLLM from taking GPU memory that a running server needs.
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.05,
    }
    sampling = {"temperature": 0, "max_tokens": len(_CONTINUATION.split())}
    inputs = {
        "text_input": np.array([_PROMPT], object),
        "sampling_parameters": np.array([json.dumps(sampling)], object),
        "exclude_input_in_output": np.array([True]),
    }
    success = "a one-layer model gave the right tokens; compiling and CUDA graphs were not tried"
    content = json.dumps(arguments).encode()
    return [
        TinyModel("vLLM", config, "model.json", content, inputs, judge_text, success, streams=True)
    ]


def _tensor_model(
    name: str, backend: str, filename: str, content: bytes, gpu_caveat: str = ""
) -> TinyModel:
    tensors = [("input", *pair) for pair in _SHAPES.items()] + [("output", "result", _RESULT_SHAPE)]
    config = f'backend: "{backend}"\n' + "".join(
        f'{role} {{ name: "{tensor}" data_type: TYPE_FP32 dims: {list(shape)} }}\n'
        for role, tensor, shape in tensors
    )
    return TinyModel(name, config, filename, content, _inputs(), judge_array, gpu_caveat=gpu_caveat)


def _inputs() -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: random.integers(-3, 4, shape).astype(np.float32) for name, shape in _SHAPES.items()
    }


def expected_result() -> Array:
    image, kernel, matrix = (array.astype(np.int64) for array in _inputs().values())
    windows = np.lib.stride_tricks.sliding_window_view(image[0], kernel.shape[1:])[0]
    convolved = np.tensordot(kernel, windows, axes=((1, 2, 3), (2, 3, 4)))
    result: Array = np.maximum(convolved, 0)[np.newaxis] @ matrix
    return result


def judge_array(outputs: Mapping[str, Array]) -> str:
    expected, found = expected_result(), outputs.get("result")
    if found is None or found.shape != expected.shape:
        return f"there is no `result` of shape {list(expected.shape)}"
    wrong = ~np.isclose(found, expected, rtol=0, atol=_TOLERANCE)
    if not wrong.any():
        return ""
    return (
        f"{wrong.sum()} of {wrong.size} values differ from numpy's on the CPU; "
        f"the first is {found[wrong][0]:g}, and should be {expected[wrong][0]}"
    )


def judge_text(outputs: Mapping[str, Array]) -> str:
    text = b"".join(outputs.get("text_output", ())).decode(errors="replace").strip()
    if text == _CONTINUATION:
        return ""
    return f"`{_PROMPT}` was continued with `{text}`, and not with `{_CONTINUATION}`"
