"""Translates ATen calls into the steps through which `batch_flow` follows the batch."""

from typing import Any

from ..sdk.batch_flow import AxisStep, Kind
from .operators import AtenCall, Computed

# The batch may come through any argument of these, and through only the first of the next group.
_ELEMENTWISE = {"add", "div", "maximum", "minimum", "mul", "pow", "rsub", "sub", "where"}
_ROWWISE = {
    "abs", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "alias",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "clamp", "clone", "contiguous",
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "convolution", "cos", "detach", "dropout",
    "elu", "exp", "feature_dropout", "gelu", "group_norm", "hardsigmoid", "hardswish", "hardtanh",
    "instance_norm", "layer_norm", "leaky_relu", "log", "log_softmax", "masked_fill", "max_pool1d",
    "max_pool2d", "max_pool3d", "mish", "neg", "pad", "pixel_shuffle", "prelu", "relu", "relu6",
    "rms_norm", "rsqrt", "scaled_dot_product_attention", "sigmoid", "silu", "sin", "softmax",
    "softplus", "sqrt", "tanh", "to", "type_as", "upsample_bilinear2d", "upsample_nearest2d",
    "gru", "lstm", "rnn_relu", "rnn_tanh",
}  # fmt: skip
_PRODUCTS = {"bmm", "linear", "matmul", "mm"}
_REDUCTIONS = {"amax", "amin", "argmax", "argmin", "logsumexp", "max", "mean", "min", "sum"}


def step_of(call: AtenCall) -> AxisStep | None:
    """Return what a call does to the batch, or None if that is not known."""
    operator, arguments = call.operator, call.arguments
    values = list(arguments.values())

    def step(
        kind: Kind, numbers: Any = (), data: Any = None, *, keeps_rank: bool = True
    ) -> AxisStep:
        inputs = _as_list(values[:1] if data is None else data)
        return AxisStep(
            kind,
            operator,
            tuple(value.name for value in inputs if isinstance(value, Computed)),
            # A second result is a state or a statistic, unless a list is being unpacked.
            call.outputs if operator == "alias" else call.outputs[:1],
            tuple(number if isinstance(number, int) else None for number in _as_list(numbers)),
            keeps_rank,
        )

    if operator in _ELEMENTWISE:
        return step("rowwise", data=values)
    if operator in _ROWWISE:
        return step("rowwise")
    if operator in _PRODUCTS:
        return step("product")
    if operator in _REDUCTIONS:
        return step("along" if arguments.get("keepdim") is True else "remove", arguments.get("dim"))
    match operator:
        case "view" | "reshape" if "dtype" not in arguments:
            return step("reshape", arguments.get("size", arguments.get("shape")))
        case "flatten":
            return step("reshape", (None,))
        case "permute":
            return step("permute", arguments.get("dims"))
        case "transpose":
            return step("swap", values[1:3])
        case "t":
            return step("swap", (0, 1))
        case "unsqueeze":
            return step("insert", arguments.get("dim"))
        case "select" | "squeeze":
            return step("remove", arguments.get("dim"))
        case "slice" if _takes_all(arguments):  # A trace records `x[:, 0]` as a slice of axis 0.
            return step("rowwise")
        case "slice" | "narrow" | "chunk" | "split" | "split_with_sizes":
            return step("along", arguments.get("dim"))
        case "cat":
            return step("along", arguments.get("dim"), data=arguments.get("tensors", ()))
        case "embedding":
            return step("rowwise", data=values[1:2], keeps_rank=False)
    return None


def _takes_all(arguments: dict[str, Any]) -> bool:
    end = arguments.get("end")
    reaches_end = end is None or (isinstance(end, int) and end >= 2**62)
    return arguments.get("start") in (None, 0) and reaches_end and arguments.get("step") == 1


def _as_list(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple) else [value]
