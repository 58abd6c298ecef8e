"""Chooses the hint for an error of ONNX Runtime. No hint quotes the error, which may hold data."""

import re
from pathlib import Path

from ..sdk import Load, describe_folder, find_file, under_label
from ..sdk.file_hints import custom_operator_hint, damaged_file_hint
from .model_file import UnreadableModel, read_model
from .options import ARENA_SHRINKAGE

_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_NEWEST_OPSET = re.compile(r"is till opset (\d+)")
_EXTERNAL_DATA = re.compile(r"external (?:data|initializer)", re.IGNORECASE)
# CUDA's provider also fails to parse `device_id` when the driver is at fault.
_REFUSED_OPTION = re.compile(
    r'Unknown provider option|Failed to parse provider option "(?!device_id")'
    r"|Invalid TensorRT EP option|\[TensorRT\] The value for the key"
)
_FREE_BATCH = (
    "if this fails only with several rows, export the model with a free batch dimension or set "
    "`max_batch_size: 1`"
)


def refuses_option(text: str) -> bool:
    """Say whether an error blames a provider's option, and so the config and not the machine."""
    return bool(_REFUSED_OPTION.search(text))


def load_hint(text: str, file: Path, load: Load, version: str) -> str:
    """Return the hint for a file that ONNX Runtime `version` refused with this text."""
    upgrade = f"upgrade ONNX Runtime from {version}"
    if refuses_option(text):
        return f"correct that parameter of `gpu_execution_accelerator`; if it is new, {upgrade}"
    if newest := _NEWEST_IR.search(text):
        return f"{upgrade}, or save the model with `model.ir_version = {newest[1]}` or lower"
    if newest := _NEWEST_OPSET.search(text):
        return f"{upgrade}, or export the model with opset {newest[1]} or lower"
    if "is not a registered function/op" in text:
        hint = custom_operator_hint(load, "`SessionOptions.register_custom_ops_library`")
        return f"if the operator is ONNX Runtime's own, {upgrade}; otherwise, {hint}"
    if "No Op registered for" in text:
        return f"export the model with an opset that has that operator, or {upgrade}"
    if "Could not find an implementation" in text:
        return f"export that operator with a type such as FP32, or {upgrade}"
    if not file.exists():
        folder = describe_folder(Path(load.directory), file.parent, load.label)
        return f"a model that is a folder needs its graph in `model.onnx`; {folder}"
    if "Protobuf parsing failed" in text or "No graph was found" in text:
        return damaged_file_hint(file) or "it is cut short or is not ONNX; copy or export it again"
    if about_weights := _external_data_hint(text, file, load):
        return about_weights
    if "invalid model" in text or "InferenceError" in text or "Type Error" in text:
        return "export the model again, and test it with `onnx.checker.check_model`"
    return f"open the file with `onnxruntime.InferenceSession` {version}, to rule out the config"


def run_hint(text: str, max_batch_size: int) -> str | None:
    """Return the hint for a failed run, or None if the general one fits."""
    if "cannot be reshaped" in text or "Got invalid dimensions" in text:
        hint = "send a size that the graph takes, and narrow `dims` to it"
        return f"{_FREE_BATCH}; otherwise {hint}" if max_batch_size > 1 else hint
    if "out of data bounds" in text:
        return "keep ids within the model's table; check that the tokenizer is this model's"
    if "Required inputs" in text or "Missing Input" in text:
        return "send that input, and remove its `optional: true`, since the graph needs it"
    if "arena" in text and "shrink" in text:
        return f"in `{ARENA_SHRINKAGE}`, list only devices whose arena is in use"
    return None


def _external_data_hint(text: str, file: Path, load: Load) -> str | None:
    """Name the file of weights that the graph refers to and lacks, and what lies nearby."""
    try:
        locations = sorted(read_model(file).external_files)
    except (OSError, UnreadableModel):
        return None
    root = Path(load.directory)
    is_inside = file.is_relative_to(root)
    beside = under_label(load.label, file.parent.relative_to(root)) if is_inside else None
    for location in locations if beside else ():
        if Path(location).is_absolute() or ".." in Path(location).parts:
            return f"save the model again with its external data inside {beside}"
        path = file.parent / location
        if not path.exists():
            found = find_file(root, (path.name,), load.version)
            nearby = describe_folder(root, path.parent, load.label)
            return f"put its external data at {beside}/{location}; " + (
                f"there is {load.label}/{found}" if found else nearby
            )
        if hint := damaged_file_hint(path):
            return f"for {beside}/{location}, {hint}"
    if locations and _EXTERNAL_DATA.search(text):
        return "copy its external data again, whole, from the same export, and not as a link"
    return None
