"""All that an engine may import. An engine runs one instance of one model, inside a worker.

To write one, make a package `clearspan_engines/NAME/` whose `engine.py` defines `create`: a
subclass of `Engine`, or any function from a `WorkerContext` to an engine. The worker then calls:

1. `create(context)`, which imports the library and opens the model.
2. `complete_config`, if the config may be completed, and then `initialize` with the final config.
3. `execute(calls)` for each batch. Read a call with `call.take_inputs(self.state.signature)`, and
   answer it with `self.responder.answer(call, outputs)`, or stream with `self.responder.send`.
4. `finalize`, when the model is unloaded.

Raise `Fault(self.reporter.finding(...))`, with a code from `codes`, to fail in your own words.
The worker explains any other exception, and checks every output.

The submodules are imported only by the engines that need them:

- `tensor_engine` batches and times a model that is a plain function of tensors. Start there.
- `ragged` has `batch_input` and `batch_output`, which the tensor engine applies.
- `server_tensors` names the inputs that the server adds, and the outputs that it keeps.
- `inspection` and `batch_flow` help to read a model's file against its config.
- `file_hints` has hints for a file that does not open.
- `parameters` reads the config's `parameters`.
- `codes` has the finding codes.
- `extras` imports an optional library, or says how to install it.
- `llm` has the tensors and files of a language model.
"""

from ..findings.finding import Code, Fault, Finding, clip, name_list, near_match
from ..findings.nearby import describe_folder, find_file
from ..findings.places import python_source, under_label
from ..protocol import queries
from ..protocol.events import Event, LogLevel, span_event
from ..protocol.frames import SEQUENCE_END, SEQUENCE_START, Load, Options, Parameters, Response
from ..protocol.queries import QueryToGateway
from ..protocol.signature import Signature, TensorSpec, fits
from ..protocol.tensors import (
    DTYPES,
    Array,
    Shape,
    datatype_of,
    describe,
    to_array,
    to_bytes,
    unpack_elements,
)
from ..worker.bls import BlsCall, response_cost
from ..worker.context import WorkerContext
from ..worker.detectors.memory_growth import PrivateMemory
from ..worker.engine import Engine
from ..worker.instrument.failures import CallHolder
from ..worker.loaded_source import remember_source
from ..worker.padding import pad_inputs
from ..worker.places import root_cause, summarize
from ..worker.reporter import Reporter
from ..worker.responder import Responder, SendRefused
from ..worker.state import NamedArray, WorkerCall, WorkerState, active_batch, current_batch
from ..worker.threads import embedded_worker, start_own_thread

__all__ = [
    "DTYPES", "SEQUENCE_END", "SEQUENCE_START", "Array", "BlsCall", "CallHolder", "Code",
    "Engine", "Event", "Fault", "Finding", "Load", "LogLevel", "NamedArray", "Options",
    "Parameters", "PrivateMemory", "QueryToGateway", "Reporter", "Responder", "Response",
    "SendRefused", "Shape", "Signature", "TensorSpec", "WorkerCall", "WorkerContext", "WorkerState",
    "active_batch", "clip", "current_batch", "datatype_of", "describe", "describe_folder",
    "embedded_worker", "find_file", "fits", "name_list", "near_match", "pad_inputs",
    "python_source", "queries", "remember_source", "response_cost", "root_cause", "span_event",
    "start_own_thread", "summarize", "to_array", "to_bytes", "under_label", "unpack_elements",
]  # fmt: skip
