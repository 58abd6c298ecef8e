"""An ONNX Runtime session on the CPU. A batch is joined into one run, and split again."""

import os
from time import monotonic_ns
from typing import Any

import numpy as np

from ..contract.catalogue.lifecycles import EXECUTE_RAISED
from ..contract.catalogue.tensors import BATCH_ROWS_MISMATCH
from ..contract.catalogue.workers import LOAD_FAILED
from ..contract.findings import Fault
from ..contract.tensors import Array
from ..worker.calls import Call
from ..worker.desk import Desk
from ..worker.engine import Engine
from ..worker.outputs import NamedArray
from ..worker.places import summarize
from .config import complete, disagreements, read_graph

_OPTIMIZATION_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class OnnxEngine(Engine):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        runtime = self._import_runtime()
        file = self.model_file / "model.onnx" if self.model_file.is_dir() else self.model_file
        self._where = f"{desk.load.label}/{file.relative_to(desk.load.directory)}"
        try:
            options = _session_options(runtime, desk.load.config)
            self._session = runtime.InferenceSession(str(file), options, ["CPUExecutionProvider"])
        except Exception as error:
            hint = "check that the file is a whole ONNX model, and not a Git LFS pointer"
            raise self._load_fault(summarize(error), hint, where=self._where) from error
        self._graph = read_graph(self._session)
        if desk.load.device_kind == "GPU":
            desk.log("warning", "engine", "KIND_GPU: the ONNX engine runs on the CPU")

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return complete(config, self._graph)

    def initialize(self, config: dict[str, Any]) -> None:
        sequences = config.get("sequence_batching", {})
        supplied = {control["name"] for control in sequences.get("control_input", ())}
        supplied |= {state["input_name"] for state in sequences.get("state", ())}
        if found := next(disagreements(self.desk.signature, self._graph, supplied), None):
            raise self._load_fault(
                found.message, found.hint, tensor=found.tensor, where=found.where
            )

    def execute(self, calls: list[Call]) -> None:
        # The batcher keeps shapes apart, unless the config calls an input ragged.
        groups: dict[Any, list[tuple[Call, dict[str, Array]]]] = {}
        for call in calls:
            inputs = dict(call.take_inputs())
            layout = frozenset((name, array.shape[1:]) for name, array in inputs.items())
            groups.setdefault(layout if call.rows else call.id, []).append((call, inputs))
        calls[0].batch.called_ns = monotonic_ns()
        for group in groups.values():
            self._run([call for call, _ in group], [inputs for _, inputs in group])

    def _run(self, calls: list[Call], inputs: list[dict[str, Array]]) -> None:
        desk = self.desk
        declared = desk.signature.outputs
        names = list(dict.fromkeys(name for call in calls for name in call.wanted or declared))
        try:
            feed = {name: _join([each[name] for each in inputs]) for name in inputs[0]}
            results = self._session.run(names, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs[0].items())
            lead = f"model `{desk.model}`, given {shapes}, failed in ONNX Runtime with"
            hint = "the message names the node; check the inputs' values and free dimensions"
            finding = desk.explain(EXECUTE_RAISED, error, lead, hint, where=self._where)
            for call in calls:
                call.fail(finding)
            return
        calls[0].batch.returned_ns = monotonic_ns()
        pairs = list(zip(names, results, strict=True))
        if len(calls) == 1:
            calls[0].answer([NamedArray(name, array) for name, array in pairs])
            return
        self._check_rows(pairs, sum(call.rows for call in calls))
        start = 0
        for call in calls:
            rows = slice(start, start + call.rows)
            call.answer([NamedArray(name, array[rows]) for name, array in pairs])
            start = rows.stop

    def _check_rows(self, outputs: list[tuple[str, Array]], rows: int) -> None:
        """Splitting such an output would give requests one another's data."""
        for name, array in outputs:
            if array.shape[:1] != (rows,):
                finding = self.desk.finding(
                    BATCH_ROWS_MISMATCH,
                    f"output `{name}` of model `{self.desk.model}` has shape {list(array.shape)}, "
                    f"so it cannot be split among a batch of {rows} rows",
                    "remove `dynamic_batching`, or export the model with a batch dimension",
                    tensor=name,
                    actual_shape=array.shape,
                    expected_rows=rows,
                )
                finding.status = "INTERNAL"
                raise Fault(finding)

    def _import_runtime(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError as error:
            hint = "install the `onnx` extra: in clearspan's checkout, `pip install '.[onnx]'`"
            raise self._load_fault(f"it needs ONNX Runtime ({error})", hint) from error
        return onnxruntime

    def _load_fault(self, reason: str, hint: str, **context: Any) -> Fault:
        message = f"model `{self.desk.model}` failed to load: {reason}"
        return Fault(self.desk.finding(LOAD_FAILED, message, hint, **context))


def _session_options(runtime: Any, config: dict[str, Any]) -> Any:
    """The settings that Triton's ONNX backend reads from a config."""
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    options = runtime.SessionOptions()
    options.intra_op_num_threads = int(parameters.get("intra_op_thread_count", 0))
    options.inter_op_num_threads = int(parameters.get("inter_op_thread_count", 0))
    if parameters.get("execution_mode") == "1":
        options.execution_mode = runtime.ExecutionMode.ORT_PARALLEL
    level = config.get("optimization", {}).get("graph", {}).get("level")
    if name := _OPTIMIZATION_LEVELS.get(level):
        options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, name)
    for key, value in parameters.items():
        if key.startswith("session."):
            options.add_session_config_entry(key, value)
    return options


def _join(arrays: list[Array]) -> Array:
    joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    if joined.dtype != object:
        return joined
    # ONNX Runtime would turn b"x" into the text "b'x'".
    return np.array([item.decode() for item in joined.flat], dtype=object).reshape(joined.shape)


create = OnnxEngine
