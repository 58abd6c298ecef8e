"""Works out which of a graph's small tensors are known before it runs."""

from collections.abc import Collection

from .model_file import ModelFile, Numbers

_KEEP_VALUES = ("Identity", "Cast", "CastLike", "Unsqueeze", "Squeeze", "Reshape")


def constants_of(model: ModelFile, supplied: Collection[str]) -> dict[str, Numbers]:
    """Return the flattened values of the constants. They are empty if the constant is large.

    An initializer that is `supplied` by requests is no constant. A concatenation with a constant
    first part, as the target of a reshape often is, has None for each part that is computed.
    """
    known = {name: value for name, value in model.initializers.items() if name not in supplied}
    for node in model.nodes:
        if not node.outputs:
            continue
        has_constant_input = bool(node.inputs) and node.inputs[0] in known
        if node.operator == "Constant":
            known[node.outputs[0]] = next(iter(node.attributes.values()), ())
        elif node.operator in _KEEP_VALUES and has_constant_input:
            known[node.outputs[0]] = known[node.inputs[0]]
        elif node.operator == "Concat" and has_constant_input:
            parts = (known.get(name) or (None,) for name in node.inputs)
            known[node.outputs[0]] = tuple(value for part in parts for value in part)[:64]
    return known
