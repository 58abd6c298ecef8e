"""An ONNX Runtime session, on the CPU or on one GPU."""

import ctypes
import os
from typing import Any

import numpy as np

from ..sdk import Array, PrivateMemory, WorkerCall, WorkerContext, summarize
from ..sdk.codes import OUT_OF_MEMORY
from ..sdk.extras import import_extra, install_command
from ..sdk.inspection import Flaw
from ..sdk.server_tensors import supplied_inputs
from ..sdk.tensor_engine import Arrays, TensorEngine
from .arena import ArenaWatch
from .config import complete, disagreements, flat_inputs, read_graph
from .hints import load_hint, refuses_option, run_hint
from .inspection import find_flaws
from .model_file import UnreadableModel, graph_path, read_model
from .options import DENORMAL_AS_ZERO, run_options, session_options, uses_arena
from .providers import CUDA, TENSORRT, Providers, wanted_providers

_BFLOAT16 = 16  # This is the type's number in ONNX's TensorProto.
_MATH_LIBRARY = "libm.so.6"
_MAX_FENV_BYTES = 256  # C's `fenv_t` takes 32 bytes on x86-64, and 8 on Arm.


class OnnxEngine(TensorEngine):
    """Runs a model under ONNX Runtime, with the settings of Triton's ONNX backend."""

    library = "ONNX Runtime"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        extra = "onnx-gpu" if self.load.device_kind == "GPU" else "onnx"
        self._runtime = import_extra(self.reporter, "onnxruntime", extra)
        wanted = wanted_providers(self)
        # Each instance reads the options, or it would take their parameters for misspellings.
        threads = session_options(self._runtime, self).intra_op_num_threads
        # A session may be run from several threads at once.
        self._session = self.state.shared.get("session", lambda: self._open(wanted))
        if self.load.shared_by and DENORMAL_AS_ZERO in self.parameters.given:
            # Of the threads that run a session, ONNX Runtime sets up only the one that opened it.
            _set_float_mode(self.state.shared.get("float_mode", _float_mode))
        in_use = self._session.get_providers()
        self._check_providers(wanted, in_use)
        self._gpu = self.load.device_id if CUDA in in_use else None
        self._run_options = run_options(self._runtime, self, self._gpu)
        self.parameters.warn_of_misspellings()
        version = self._runtime.__version__
        self.record_device(self._gpu, version=version, providers=in_use, threads=threads)

        graph = self._graph = read_graph(self._session)
        self._datatypes = {
            name: tensor.datatype for tensors in graph for name, tensor in tensors.items()
        }
        # Binding keeps the copies apart from the run, and is the only way to pass BF16.
        # It cannot carry strings. It also waits for the whole GPU, and so for the other instances
        # of a shared session, whereas a plain run waits only for its own stream.
        datatypes = set(self._datatypes.values())
        times_copies = self._gpu is not None and not self.load.shared_by
        self._binds = "BYTES" not in datatypes and (times_copies or "BF16" in datatypes)
        self._arena: ArenaWatch | None = None

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return complete(config, self._graph)

    def initialize(self, config: dict[str, Any]) -> None:
        super().initialize(config)
        padded = self.state.signature.pad_values.keys()
        self.ragged.flattened |= flat_inputs(config, self._graph) - padded
        supplied = set(supplied_inputs(config))
        found = next(disagreements(self.state.signature, self._graph, supplied, self.ragged), None)
        if found:
            raise self.load_fault(found.message, found.hint, tensor=found.tensor, where=found.where)
        if {"BF16", "BYTES"} <= set(self._datatypes.values()):
            reason = "ONNX Runtime's Python API cannot pass BF16 and strings in one run"
            raise self.load_fault(reason, "cast the BF16 inputs and outputs to FP32 in the graph")
        self.report_flaws(lambda: self._flaws(config))
        sizes_vary = any(-1 in spec.shape for spec in self.state.signature.inputs.values())
        if sizes_vary and self._gpu is None and uses_arena(self):
            self._arena = ArenaWatch(self.state, self.reporter, PrivateMemory().size_bytes)

    def execute(self, calls: list[WorkerCall]) -> None:
        arena = self._arena
        if arena is not None and arena.begin_if_largest(calls):
            super().execute(calls)
            arena.end(calls)
        else:
            super().execute(calls)

    def describe_error(self, error: Exception) -> tuple[str, str]:
        summary, hint = super().describe_error(error)
        return summary, run_hint(str(error), self.state.signature.max_batch_size) or hint

    def copy_in(self, inputs: Arrays) -> Any:
        if not self._binds:
            return {
                name: _as_text(array) if array.dtype.hasobject else array
                for name, array in inputs.items()
            }
        binding = self._session.io_binding()
        for name, array in inputs.items():
            if self._datatypes.get(name) == "BF16":
                value = self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
                binding.bind_ortvalue_input(name, value)
            else:  # This copies it to the device of its first node.
                binding.bind_cpu_input(name, array)
        binding.synchronize_inputs()
        return binding

    def compute(self, inputs: Any, names: list[str]) -> Any:
        if not self._binds:
            return self._session.run(names, inputs, self._run_options)
        stays_on_gpu = self._gpu is not None and not self._has_bf16(names)
        for name in names:
            inputs.bind_output(name, *(("cuda", self._gpu) if stays_on_gpu else ("cpu", 0)))
        self._session.run_with_iobinding(inputs, self._run_options)
        inputs.synchronize_outputs()
        return inputs

    def copy_out(self, results: Any, names: list[str]) -> list[Array]:
        if not self._binds:
            outputs: list[Array] = results
        elif self._has_bf16(names):
            outputs = [_host_array(value) for value in results.get_outputs()]
        else:
            outputs = results.copy_outputs_to_cpu()
        return outputs

    def _flaws(self, config: dict[str, Any]) -> list[Flaw]:
        try:
            model = read_model(graph_path(self.model_file))
        except (OSError, UnreadableModel):  # ONNX Runtime also opens its own `.ort` format.
            return []
        return list(find_flaws(self.load.model, model, config))

    def _has_bf16(self, names: list[str]) -> bool:
        return any(self._datatypes[name] == "BF16" for name in names)

    def _open(self, wanted: Providers) -> Any:
        """Open a session with the best provider that starts.

        ONNX Runtime's own retry is turned off, because it would forget which GPU to use.
        """
        runtime = self._runtime
        providers = [
            pair for pair in wanted.items() if pair[0] in runtime.get_available_providers()
        ]
        if len(providers) > 1 and hasattr(runtime, "preload_dlls"):
            runtime.preload_dlls()  # This finds CUDA and cuDNN where pip put them.
        file = graph_path(self.model_file)
        while True:
            options = session_options(runtime, self)
            try:
                session = runtime.InferenceSession(str(file), options, providers, enable_fallback=0)
                if len(providers) == 1 or providers[0][0] in session.get_providers():
                    # Otherwise a failed run would move it to the CPU for good.
                    session.disable_fallback()
                    return session
                del session
            except Exception as error:
                hint = load_hint(str(error), file, self.load, runtime.__version__)
                fault = self.unreadable_file_fault(error, hint)
                is_out_of_memory = fault.finding.code == OUT_OF_MEMORY.name
                if len(providers) == 1 or is_out_of_memory or refuses_option(str(error)):
                    raise fault from error
                self.reporter.log("warning", "engine", f"{providers[0][0]}: {summarize(error)}")
            del providers[0]

    def _check_providers(self, wanted: Providers, in_use: list[str]) -> None:
        """Report a provider that ONNX Runtime dropped in silence because it could not start."""
        if CUDA in wanted and CUDA not in self._runtime.get_available_providers():
            hint = (
                "uninstall `onnxruntime` and, in clearspan's checkout, run "
                f"`{install_command('onnx-gpu')}`; or write KIND_CPU in `instance_group`"
            )
            self.fall_back("the CPU build of ONNX Runtime is installed", hint, providers=in_use)
        elif CUDA in wanted and CUDA not in in_use:
            hint = "the log has its reason; check the driver, CUDA and cuDNN against its version"
            self.fall_back("ONNX Runtime could not start its CUDA provider", hint, providers=in_use)
        elif TENSORRT in wanted and TENSORRT not in in_use:
            reason = "ONNX Runtime could not start TensorRT, so it runs on CUDA alone"
            hint = "the log has its reason; TensorRT's libraries must be on LD_LIBRARY_PATH"
            self.fall_back(reason, hint, to_cpu=False, providers=in_use)


def _float_mode() -> bytes:
    """Return this thread's floating-point environment, which says how it treats denormals."""
    environment = ctypes.create_string_buffer(_MAX_FENV_BYTES)
    ctypes.CDLL(_MATH_LIBRARY).fegetenv(environment)
    return environment.raw


def _set_float_mode(environment: bytes) -> None:
    ctypes.CDLL(_MATH_LIBRARY).fesetenv(environment)


def _as_text(array: Array) -> Array:
    """Decode an array of bytes, since ONNX Runtime would turn b"x" into the text "b'x'"."""
    return np.array([item.decode() for item in array.flat], dtype=object).reshape(array.shape)


def _host_array(value: Any) -> Array:
    if value.element_type() != _BFLOAT16:
        array: Array = value.numpy()
        return array
    bits = np.empty(value.shape(), np.uint16)
    ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
    return bits


create = OnnxEngine
