"""Models that are files saved by a library, for the ONNX and PyTorch engines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

# Nothing runs until four rows are there, so a test decides what shares a batch.
IN_FOURS = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"


@dataclass
class SavedModel:
    """`save` is given the version's folder. `config` is the whole of config.pbtxt, if any."""

    name: str
    config: str | None
    save: Callable[[Path], object]

    def write(self, repository):
        folder = Path(repository, self.name, "1")
        folder.mkdir(parents=True)
        self.save(folder)
        if self.config is not None:
            (folder.parent / "config.pbtxt").write_text(self.config)


def graph(text):
    """An ONNX model from a graph in ONNX's text syntax, without its name."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> main {text}')


def dense_graph():
    model = graph("(float[N, 3] x) => (float[N, 64] y) { h = MatMul(x, w)  y = Tanh(h) }")
    weights = np.random.default_rng(1).normal(size=(3, 64)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def onnx_model(name, model, config):
    config = f'backend: "onnxruntime"\n{config}'
    return SavedModel(name, config, lambda folder: onnx.save(model, folder / "model.onnx"))


def config_json(inputs, outputs=("y",), max_batch_size=4):
    """A config as an engine gets it. `inputs` maps each name to its dims."""
    return {
        "max_batch_size": max_batch_size,
        "input": [{"name": n, "data_type": "TYPE_FP32", "dims": d} for n, d in inputs.items()],
        "output": [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]} for name in outputs],
    }
