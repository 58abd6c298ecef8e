"""The tensors that the sequence batcher adds to a request: controls and implicit state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import DTYPES, Shape, Tensor, byte_size, to_bytes

# These fields of a control hold its false and true values, each in the datatype given here.
FLAG_FIELDS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


def _datatype_in(message: Any) -> str:
    """Return the KServe name of a config message's `data_type`, such as "FP32"."""
    enum = message.DESCRIPTOR.fields_by_name["data_type"].enum_type
    name: str = enum.values_by_number[message.data_type].name
    return name.removeprefix("TYPE_").replace("STRING", "BYTES")


def zeros(name: str, datatype: str, shape: Shape) -> Tensor:
    """Make a tensor of zeros, or of empty strings."""
    # Four zero bytes are also an empty BYTES element.
    return Tensor(name, datatype, shape, bytes(byte_size(datatype, shape) or 4 * math.prod(shape)))


@dataclass(frozen=True)
class _ControlInput:
    name: str
    kind: str  # This is START, END, READY or CORRID.
    datatype: str
    false_true: Sequence[Any]


class Controls:
    """The `control_input` and `state` of a model's `sequence_batching`, as tensors.

    `initial_state` has the state inputs of a sequence's first request. `state_inputs` maps each
    state output to the input that it becomes, and `state_outputs` has the specs of those outputs.
    """

    def __init__(self, signature: Signature, settings: Any, read: Callable[[str], bytes]) -> None:
        """`read` returns the contents of a file in the model's `initial_state` folder."""
        self._model = signature.model
        batch: Shape = (1,) if signature.max_batch_size else ()
        self._shape = (*batch, 1)
        self._controls = [
            _read_control(entry.name, control)
            for entry in settings.control_input
            for control in entry.control
        ]
        self.initial_state = {
            state.input_name: _initial_state(state, batch, read) for state in settings.state
        }
        self.state_inputs = {state.output_name: state.input_name for state in settings.state}
        self.state_outputs = {
            state.output_name: TensorSpec(
                state.output_name, _datatype_in(state), (*(-1 for _ in batch), *state.dims)
            )
            for state in settings.state
        }

    def tensors(self, sequence_id: int | str, flags: int, *, ready: bool) -> list[Tensor]:
        """Make one request's control inputs. Raises Fault if CORRID cannot hold the id."""
        truth = {"START": flags & SEQUENCE_START, "END": flags & SEQUENCE_END, "READY": ready}
        tensors = []
        for control in self._controls:
            if control.kind == "CORRID":
                value = self._id_as(control.datatype, sequence_id) if ready else 0
            else:
                value = control.false_true[bool(truth[control.kind])]
            data = to_bytes(np.array([value], DTYPES[control.datatype]), control.datatype)
            tensors.append(Tensor(control.name, control.datatype, self._shape, data))
        return tensors

    def _id_as(self, datatype: str, sequence_id: int | str) -> int | str:
        if datatype == "BYTES":
            return str(sequence_id)
        if isinstance(sequence_id, int) and sequence_id <= np.iinfo(DTYPES[datatype]).max:
            return sequence_id
        raise Fault(
            MALFORMED_REQUEST(
                f"model `{self._model}` takes sequence ids as {datatype}, which cannot hold "
                f"{sequence_id!r}",
                "send such an id, or change the `data_type` of the CORRID control",
                model=self._model,
            )
        )


def _read_control(name: str, control: Any) -> _ControlInput:
    kind = type(control).Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
    for field, datatype in FLAG_FIELDS.items():
        if values := getattr(control, field):
            return _ControlInput(name, kind, datatype, list(values))
    return _ControlInput(name, kind, _datatype_in(control), ())


def _initial_state(state: Any, batch: Shape, read: Callable[[str], bytes]) -> Tensor:
    name, datatype = state.input_name, _datatype_in(state)
    if not state.initial_state:
        return zeros(name, datatype, (*batch, *(abs(size) for size in state.dims)))
    initial = state.initial_state[0]
    tensor = zeros(name, datatype, (*batch, *initial.dims))
    if initial.data_file:
        data = read(initial.data_file)
        tensor.data = data if datatype == "BYTES" else data[: len(tensor.data)]
    return tensor
