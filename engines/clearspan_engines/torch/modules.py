"""The two kinds of saved module, each as a function of its named arguments."""

import warnings
from importlib import import_module
from pathlib import Path
from typing import Any


class ScriptedModule:
    """A file from `torch.jit.save`."""

    def __init__(self, torch: Any, file: Path, device: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # TorchScript itself is deprecated.
            self._module = torch.jit.load(str(file), map_location=device).eval()
        declared = self._module.forward.schema.arguments[1:]  # The first is `self`.
        self.arguments = [argument.name for argument in declared]
        self.required = sum(not argument.has_default_value() for argument in declared)
        self.takes_dict = [str(argument.type) for argument in declared] == ["Dict[str, Tensor]"]

    def __call__(self, values: dict[str, Any]) -> Any:
        return self._module.forward(**values)


class ExportedModule:
    """A file from `torch.export.save`. Its arguments are the leaves of what `forward` took."""

    takes_dict = False

    def __init__(self, torch: Any, file: Path, device: Any) -> None:
        with file.open("rb") as stream:  # Given a path, it would insist on the suffix.
            program = torch.export.load(stream)
        if device is not None:
            # `.to()` would miss constants, and the devices that are written into the graph.
            program = import_module("torch.export.passes").move_to_device_pass(program, device)
        self._module = program.module()
        self._layout = program.call_spec.in_spec
        specs = program.graph_signature.input_specs
        self._leaves = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        # A leaf with a value is a constant that was fixed at export.
        self.arguments = [leaf.name for leaf in self._leaves if not hasattr(leaf, "value")]
        self.required = len(self.arguments)

    def __call__(self, values: dict[str, Any]) -> Any:
        leaves = [
            leaf.value if hasattr(leaf, "value") else values[leaf.name] for leaf in self._leaves
        ]
        positional, named = self._layout.unflatten(leaves)
        return self._module(*positional, **named)
