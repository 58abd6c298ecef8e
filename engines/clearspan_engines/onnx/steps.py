"""Translates ONNX operators into the steps through which `batch_flow` follows the batch."""

from collections.abc import Mapping

from ..sdk.batch_flow import AxisStep, Kind
from .model_file import Numbers, OnnxNode

# The batch may come through any input of these, and through only the first of the next group.
_ELEMENTWISE = {
    "Add", "And", "BiasGelu", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
}  # fmt: skip
_ROWWISE = {
    "Abs", "AveragePool", "BatchNormalization", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Conv",
    "ConvInteger", "ConvTranspose", "Cos", "CumSum", "DepthToSpace", "DequantizeLinear", "Dropout",
    "DynamicQuantizeLinear", "Elu", "Erf", "Exp", "FastGelu", "Floor", "FusedConv", "Gelu",
    "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "HardSigmoid", "HardSwish",
    "Identity", "InstanceNormalization", "LRN", "LayerNormalization", "LeakyRelu", "Log",
    "LogSoftmax", "LpNormalization", "MaxPool", "Mish", "Neg", "Not", "PRelu", "Pad", "QLinearConv",
    "QuantizeLinear", "RMSNormalization", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign",
    "Sin", "SkipLayerNormalization", "Softmax", "Softplus", "SpaceToDepth", "Sqrt", "Tanh", "Tile",
    "Upsample",
}  # fmt: skip
_PRODUCTS = {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"}
_DOMAINS = ("", "ai.onnx", "com.microsoft")


def step_of(node: OnnxNode, constants: Mapping[str, Numbers]) -> AxisStep | None:
    """Return what a node does to the batch, or None if that is not known."""
    operator, attributes = node.operator, node.attributes
    if node.domain not in _DOMAINS or not (node.inputs and node.outputs):
        return None
    name = node.name or f"{operator} to {node.outputs[0]}"

    def step(kind: Kind, numbers: Numbers = (), *, keeps_rank: bool = True) -> AxisStep:
        # A second output is a mask or a statistic, except in a split.
        outputs = node.outputs if operator == "Split" else node.outputs[:1]
        inputs = (
            node.inputs if operator in _ELEMENTWISE or operator == "Concat" else node.inputs[:1]
        )
        return AxisStep(kind, name, inputs, outputs, numbers, keeps_rank)

    def argument(attribute: str, position: int) -> Numbers:
        """Return numbers that were an attribute in early opsets, and are an input in later ones."""
        given = node.inputs[position] if position < len(node.inputs) else ""
        return attributes.get(attribute) or constants.get(given, ())

    if operator in _ELEMENTWISE or operator in _ROWWISE:
        return step("rowwise")
    if operator in _PRODUCTS:
        return None if any(attributes.get("transA", ())) else step("product")
    if operator.startswith("Reduce") or operator in ("ArgMax", "ArgMin"):
        kind: Kind = "along" if all(attributes.get("keepdims", ())) else "remove"
        return step(kind, attributes.get("axis") or argument("axes", 1))
    match operator:
        case "Reshape":
            return step("reshape", argument("shape", 1) or (None,))
        case "Flatten":
            return step("reshape", (1, -1) if attributes.get("axis") == (0,) else (-1, -1))
        case "Transpose":
            return step("permute", attributes.get("perm", ()))
        case "Unsqueeze":
            return step("insert", argument("axes", 1))
        case "Squeeze":
            return step("remove", argument("axes", 1))
        case "Concat" | "Split":
            return step("along", attributes.get("axis", (0,)))
        case "Slice":
            return step("along", argument("axes", 3))
        case "Resize" if not any(sizes in constants for sizes in node.inputs[3:]):
            return step("rowwise")  # Constant sizes are left out, since they set the batch's too.
        case "GRU" | "LSTM" | "RNN" if not any(attributes.get("layout", ())):
            return step("insert", (1,))  # The result has a new axis for the directions.
        case "Gather" if node.inputs[0] in constants and attributes.get("axis", (0,)) == (0,):
            return AxisStep("rowwise", name, node.inputs[1:], node.outputs, keeps_rank=False)
        case "Gather":
            return step("along", attributes.get("axis", (0,)), keeps_rank=False)
    return None
