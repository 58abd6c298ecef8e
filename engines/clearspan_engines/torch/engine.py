"""A saved PyTorch module, on the CPU or on one GPU."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..sdk import Array, Fault, WorkerContext, name_list, near_match, summarize
from ..sdk.codes import BAD_EXECUTE_RETURN
from ..sdk.extras import import_extra
from ..sdk.parameters import switch, whole_number
from ..sdk.server_tensors import sequence_states, supplied_inputs
from ..sdk.tensor_engine import Arrays, TensorEngine
from .hints import load_hint, run_hint
from .inspection import find_flaws
from .modules import Module, NotAModule, kind_of_file
from .naming import NamingError, match_inputs, output_positions

_IGNORED = dict.fromkeys(
    ("ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING", "ENABLE_TENSOR_FUSER", "ENABLE_NVFUSER"),
    "PyTorch's defaults apply; DISABLE_OPTIMIZED_EXECUTION turns the JIT's optimizer off",
)
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_IN_TORCHSCRIPT = "The following operation failed in the TorchScript interpreter"


class TorchEngine(TensorEngine):
    """Runs a saved module under PyTorch, with the conventions of Triton's PyTorch backend."""

    library = "PyTorch"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        torch = self._torch = import_extra(self.reporter, "torch", "torch")
        self._apply_settings()
        gpu = self._choose_gpu()
        self._torch_device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        stream = 0
        if self.load.shared_by:
            self._module = self.state.shared.get("module", self._open).replicate()
            stream = 0 if gpu is None else self._use_own_stream()
        else:
            self._module = self._open()
        version, threads = str(torch.__version__), torch.get_num_threads()
        self.record_device(gpu, stream, version=version, threads=threads)
        self._argument_of_input: dict[str, str] = {}
        self._position_of_output: dict[str, int] = {}
        self._bf16_inputs: set[str] = set()

    def initialize(self, config: dict[str, Any]) -> None:
        super().initialize(config)
        module, signature = self._module, self.state.signature
        self._position_of_output = output_positions(config)
        if not self._position_of_output:
            hint = "list its inputs and outputs in config.pbtxt: a PyTorch file does not name them"
            raise self.load_fault("its config has no outputs", hint)
        states = sequence_states(config)
        self._bf16_inputs = {s.name for s in signature.inputs.values() if s.datatype == "BF16"}
        self._bf16_inputs |= {s["input_name"] for s in states if s["data_type"] == "TYPE_BF16"}
        if not module.takes_dict:
            inputs = [*signature.inputs, *supplied_inputs(config)]
            try:
                self._argument_of_input = match_inputs(inputs, module.arguments, module.required)
            except NamingError as error:
                raise self.load_fault(str(error), error.hint) from None
        self.report_flaws(lambda: find_flaws(self.load.model, module, config))

    def copy_in(self, inputs: Arrays) -> dict[str, Any]:
        values = {name: self._to_torch(name, array) for name, array in inputs.items()}
        if self._module.takes_dict:
            return {self._module.arguments[0]: values}
        return {self._argument_of_input[name]: value for name, value in values.items()}

    def compute(self, inputs: dict[str, Any], names: list[str]) -> Any:
        torch = self._torch
        with (
            torch.inference_mode() if self._inference_mode else torch.no_grad(),
            torch.jit.optimized_execution(self._optimizes),
        ):
            return self._module(inputs)

    def copy_out(self, results: Any, names: list[str]) -> list[Array]:
        outputs = [self._to_numpy(name, self._pick(results, name)) for name in names]
        if self._cleans_cache:
            self._torch.cuda.empty_cache()
        return outputs

    def describe_error(self, error: Exception) -> tuple[str, str]:
        summary, hint = super().describe_error(error)
        text = str(error).strip()
        if _IN_TORCHSCRIPT in text:
            # Before the cause comes a traceback with the model's source, which is not for clients.
            lines = text.splitlines()
            causes = (line for line in reversed(lines) if "Error: " in line and line[:1].isalpha())
            summary = next(causes, lines[-1])
        return summary, run_hint(summary, self.state.signature.max_batch_size) or hint

    def _apply_settings(self) -> None:
        torch, setting = self._torch, self.parameters.get
        self._inference_mode = setting("INFERENCE_MODE", switch, True)
        self._optimizes = not setting("DISABLE_OPTIMIZED_EXECUTION", switch, False)
        self._cleans_cache = setting("ENABLE_CACHE_CLEANING", switch, False)
        if setting("DISABLE_CUDNN", switch, False):
            torch.backends.cudnn.enabled = False
        share = 0 if any(map(os.environ.get, _THREAD_VARIABLES)) else self.load.threads
        # Each thread that calls PyTorch has an intra-op pool of its own.
        if threads := setting("INTRA_OP_THREAD_COUNT", whole_number, share):
            torch.set_num_threads(threads)
        if threads := setting("INTER_OP_THREAD_COUNT", whole_number, 0):
            # A process has one inter-op pool, and PyTorch refuses to size it twice.
            self.state.shared.get("inter_op", lambda: torch.set_num_interop_threads(threads))
        setting("ENABLE_WEIGHT_SHARING", str, "")  # The gateway has acted on it.
        for key, hint in _IGNORED.items():
            if setting(key, str, ""):
                self.parameters.warn_ignored(key, hint)
        self.parameters.warn_of_misspellings()

    def _choose_gpu(self) -> int | None:
        torch, load = self._torch, self.load
        if load.device_kind != "GPU":
            return None
        if torch.cuda.is_available():
            torch.cuda.set_device(load.device_id)
            return load.device_id
        hint = "install a CUDA build of PyTorch that suits the driver, or write KIND_CPU"
        self.fall_back(f"PyTorch {torch.__version__} cannot use CUDA", hint)
        return None

    def _use_own_stream(self) -> int:
        """Give this thread a CUDA stream, so that its kernels can overlap the other instances'."""
        cuda = self._torch.cuda
        cuda.synchronize()  # The weights were copied on the default stream.
        cuda.set_stream(stream := cuda.Stream())
        return int(stream.cuda_stream)

    def _open(self) -> Module:
        # Under KIND_MODEL, a module stays on the devices that it was saved from.
        device = None if self.load.device_kind == "MODEL" else self._torch_device
        try:
            return kind_of_file(self.model_file)(self._torch, self.model_file, device)
        except NotAModule as error:
            raise self.load_fault(str(error), error.hint) from None
        except Exception as error:
            hint = load_hint(summarize(error), self.load, str(self._torch.__version__))
            raise self.unreadable_file_fault(error, hint) from error

    def _to_torch(self, name: str, array: Array) -> Any:
        if array.dtype.hasobject:
            return [item.decode() for item in array.flat]
        torch = self._torch
        if name in self._bf16_inputs:
            return (
                torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self._torch_device)
            )
        return torch.from_numpy(array).to(self._torch_device)

    def _pick(self, results: Any, name: str) -> Any:
        """Return the named output from whatever `forward` returned."""
        if isinstance(results, Mapping):
            if name in results:
                return results[name]
            hint = "name each output after its key in the dict"
            if near_match(name.rpartition("__")[0], map(str, results)):
                hint += ", with no `__INDEX`"
            raise self._bad_result(name, f"a dict of {name_list(map(str, results))}", hint)
        is_several = isinstance(results, (tuple, list)) and not _is_text(results)
        values = results if is_several else [results]
        if (position := self._position_of_output[name]) >= len(values):
            hint = "remove the output from the config, or name it NAME__INDEX, counting from 0"
            raise self._bad_result(name, f"{len(values)} value(s), not {position + 1}", hint)
        return values[position]

    def _to_numpy(self, name: str, value: Any) -> Array:
        torch, spec = self._torch, self.state.signature.outputs[name]
        if isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:
                # Where BF16 is not declared, its bits would pass for integers.
                value = value.view(torch.uint16) if spec.datatype == "BF16" else value.float()
            array: Array = value.numpy(force=True)
            return array
        if _is_text(value) or (value == [] and spec.datatype == "BYTES"):
            array = np.array(value, dtype=object)
            shape = spec.model_shape
            return array.reshape(shape) if len(shape) > 1 and shape.count(-1) < 2 else array
        hint = "wrap the module so that `forward` returns a flat tuple or dict of tensors"
        raise self._bad_result(name, f"a {type(value).__name__} in its place", hint)

    def _bad_result(self, name: str, returned: str, hint: str) -> Fault:
        return Fault(
            self.reporter.finding(
                BAD_EXECUTE_RETURN,
                f"model `{self.load.model}` has no output `{name}`: `forward` returned {returned}",
                hint,
                tensor=name,
                where=self.state.signature.outputs[name].where,
            )
        )


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


create = TorchEngine
