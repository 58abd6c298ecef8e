"""Chooses the hint for an error of PyTorch. No hint quotes the error, which may hold data."""

import re

from ..sdk import Load
from ..sdk.file_hints import custom_operator_hint

_UNKNOWN_OPERATOR = re.compile(
    r"Unknown builtin op: (\w+)::|failed to resolve (?:torch\.ops\.)?(\w+)\."
    r"|Unknown type name '__torch__\.torch\.classes\.(\w+)"
)
_WRONG_TYPE = re.compile(
    r"same dtype|scalar type|not implemented for '|Input type \(|dtype mismatch"
)
_WRONG_SHAPE = re.compile(r"shape '\[.*\]' is invalid for input")


def load_hint(text: str, load: Load, version: str) -> str:
    """Return the hint for a file that PyTorch `version` refused with this text."""
    unknown = _UNKNOWN_OPERATOR.search(text)
    if unknown and not {"aten", "prim"} & set(unknown.groups()):
        loader = "`torch.ops.load_library`, or imports the operator's package, such as torchvision"
        return custom_operator_hint(load, loader)
    if "has no attribute 'forward'" in text:
        return "give the module a `forward` method, since that is the one that is served"
    if "'CUDA' backend" in text or "NVIDIA driver" in text or "with CUDA enabled" in text:
        return "the file needs a GPU; save it from the CPU, or serve it with CUDA"
    if "PytorchStreamReader failed" in text or "Bad CRC" in text:
        return "the archive is damaged; copy or save it again"
    return f"if another version of PyTorch saved it, save it again under {version}, or install that"


def run_hint(text: str, max_batch_size: int) -> str | None:
    """Return the hint for a failed run, or None if the general one fits."""
    if "Guard failed" in text or "Expected input at" in text:
        return "export the model with `dynamic_shapes` for each size that varies, the batch too"
    if _WRONG_SHAPE.search(text) and max_batch_size > 1:
        return (
            "if this fails only with several rows, take the batch size from the input, as in "
            "`x.view(x.size(0), ...)`, or set `max_batch_size: 1`; otherwise check the input's size"
        )
    if _WRONG_TYPE.search(text):
        return "make each input's `data_type` the one that the module takes, and check their order"
    if "on the same device" in text:
        return "trace the module on the device that serves it, since a trace records devices"
    if "nference tensor" in text or "does not require grad" in text:
        return "set the parameter `INFERENCE_MODE` to false; gradients also need `enable_grad`"
    if "is missing value for argument" in text:
        return "send that input, and remove its `optional: true`, since `forward` has no default"
    return None
