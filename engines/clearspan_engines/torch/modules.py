"""The two kinds of saved module, each as a function of its named arguments.

Instances that share a process each run a *replica*. Replicas share the module's parameters and
code. Each has its own buffers and attributes, since `forward` may keep state in those.
"""

import copy
import re
import warnings
import zipfile
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from ..sdk.file_hints import damaged_file_hint
from .operators import Program, exported_program, scripted_program
from .relocation import open_for_device

SAVE_HINT = "save it with `torch.jit.save` or `torch.export.save`"
_USE_PYTHON = 'load it in a Python model, with `backend: "python"`'
# A quantized layer keeps its weights in this attribute, and not in parameters.
_PACKED = "_packed_params"
_FIELD = re.compile(r"(?:NamedTuple\(|, )(\w+) : ")


class NotAModule(Exception):
    """The file is not one of the two kinds of saved module."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason)
        self.hint = hint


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

    def result_names(self) -> list[str]:
        """Return the fields of the named tuple that `forward` returns, if it returns one."""
        returned = self._module.forward.schema.returns[0].type
        if returned.kind() != "TupleType":
            return []
        # PyTorch's Python API gives the names only as part of the type's text.
        names = _FIELD.findall(returned.str())
        return names if len(names) == len(returned.elements()) else []

    def program(self) -> Program:
        return scripted_program(self._module.inlined_graph, self.arguments)

    def __call__(self, values: dict[str, Any]) -> Any:
        return self._module.forward(**values)

    def replicate(self) -> "ScriptedModule":
        """Make a replica. This module must not be running."""
        # TorchScript's `deepcopy` cannot be told to skip a tensor, so the parameters are emptied.
        # That is done in place, because attributes may refer to them too, as an LSTM's list does.
        owners = dict(self._module.named_modules(remove_duplicate=False))
        parameters = [
            (path, name, parameter, parameter.data)
            for path, owner in owners.items()
            for name, parameter in owner._parameters.items()
        ]
        replica = copy.copy(self)
        try:
            for _, _, parameter, data in parameters:
                parameter.data = data.new_empty(0)
            replica._module = copy.deepcopy(self._module)
        finally:
            for _, _, parameter, data in parameters:
                parameter.data = data
        for path, name, _, data in parameters:
            getattr(_submodule(replica._module, path), name).data = data
        for path, owner in owners.items():
            if owner._c.hasattr(_PACKED) and _PACKED not in owner._modules:
                _submodule(replica._module, path)._c.setattr(_PACKED, owner._c.getattr(_PACKED))
        return replica


class ExportedModule:
    """A file from `torch.export.save`. Its arguments are the leaves of what `forward` took."""

    takes_dict = False

    def __init__(self, torch: Any, file: Path, device: Any) -> None:
        # Given a path, `torch.export.load` would insist on the suffix.
        with file.open("rb") if device is None else open_for_device(torch, file, device) as stream:
            program = torch.export.load(stream)
        if device is not None:
            # `.to()` would miss constants, and the devices that are written into the graph.
            program = import_module("torch.export.passes").move_to_device_pass(program, device)
        self._module = program.module()
        self._exported = program
        self._layout = program.call_spec.in_spec
        specs = program.graph_signature.input_specs
        self._leaves = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        # A leaf with a value is a constant that was fixed at export.
        self.arguments = [leaf.name for leaf in self._leaves if not hasattr(leaf, "value")]
        self.required = len(self.arguments)

    def result_names(self) -> list[str]:
        """Return the fields of the named tuple that `forward` returns, if it returns one."""
        return list(getattr(self._exported.call_spec.out_spec.context, "_fields", ()))

    def program(self) -> Program:
        return exported_program(self._exported, self.arguments)

    def __call__(self, values: dict[str, Any]) -> Any:
        leaves = [
            leaf.value if hasattr(leaf, "value") else values[leaf.name] for leaf in self._leaves
        ]
        positional, named = self._layout.unflatten(leaves)
        return self._module(*positional, **named)

    def replicate(self) -> "ExportedModule":
        """Make a replica. This module must not be running."""
        replica = copy.copy(self)
        replica._module = self._exported.module()  # This refers to the program's own tensors.
        torch, clones = import_module("torch"), dict[int, Any]()
        for node in replica._module.graph.nodes:
            if node.op == "get_attr":  # This is how the graph reads every tensor of the module's.
                path, _, name = node.target.rpartition(".")
                value = getattr(owner := _submodule(replica._module, path), name)
                if torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
                    setattr(owner, name, clones.setdefault(id(value), value.clone()))
        return replica


Module = ScriptedModule | ExportedModule


def _submodule(module: Any, path: str) -> Any:
    return reduce(getattr, filter(None, path.split(".")), module)


def kind_of_file(file: Path) -> type[Module]:
    """Tell the file's format from its contents, since its name may be anything."""
    if file.suffix == ".py":
        raise NotAModule(f"{file.name} is source code, not a saved module", _USE_PYTHON)
    try:
        with zipfile.ZipFile(file) as archive:
            paths = archive.namelist()
    except (zipfile.BadZipFile, IsADirectoryError):
        reason = f"{file.name} is cut short, or is not a saved module"
        raise NotAModule(reason, damaged_file_hint(file) or SAVE_HINT) from None
    entries = {path.rpartition("/")[2] for path in paths}
    if "constants.pkl" in entries:
        return ScriptedModule
    if "data.pkl" in entries:
        reason = f"{file.name} is a checkpoint from `torch.save`, with no code in it"
        raise NotAModule(reason, f"load it into its module, and {SAVE_HINT}")
    if any("/aotinductor/" in path for path in paths) and not any("/models/" in p for p in paths):
        raise NotAModule(f"{file.name} is a package compiled by AOTInductor", _USE_PYTHON)
    return ExportedModule
