"""Padded and ragged batches in the tensor engine, in memory, with numpy as the model."""

from types import SimpleNamespace

import numpy as np
import pytest

from clearspan.repository.config.padding import encode_element
from clearspan_engines.onnx.config import Graph, GraphTensor, disagreements
from clearspan_engines.protocol import frames
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import DTYPES, Tensor, to_array, to_bytes
from clearspan_engines.sdk.tensor_engine import TensorEngine
from clearspan_engines.worker.padding import trim_index
from harness.fake_worker import FakeWorker


class NumpyEngine(TensorEngine):
    """Runs `function`, and keeps the inputs of each run in `runs`."""

    library = "numpy"

    def __init__(self, function, inputs, outputs, config=None, **padding):
        self.worker = FakeWorker(decoupled=False)
        declared = [{"name": each.name, "allow_ragged_batch": each.ragged} for each in inputs]
        given = {"default_model_filename": "f", "parameters": {}, "input": declared}
        self.worker.reporter.load.config.update(given | (config or {}))
        inputs, outputs = ({each.name: each for each in side} for side in (inputs, outputs))
        self.worker.state.signature = Signature("m", "1", inputs, outputs, 64, **padding)
        super().__init__(self.worker)
        self.function, self.runs = function, []

    def copy_in(self, inputs):
        self.runs.append(inputs)
        return inputs

    def compute(self, inputs, names):
        return self.function(**inputs)

    def copy_out(self, results, names):
        return [results[name] for name in names]

    def infer(self, *batch):
        """Return each request's outputs, or its error."""
        first = len(self.worker.responses()) + 1
        requests = [
            frames.Request(id, list(map(self._tensor, arrays.items())), (), frames.Options())
            for id, arrays in enumerate(batch, first)
        ]
        self.worker.executor.run(self.execute, frames.Execute(first, requests))
        responses = sorted(self.worker.responses(), key=lambda each: each.call)[first - 1 :]
        assert not any(each.warnings for each in responses)
        return [each.error or {t.name: to_array(t) for t in each.outputs} for each in responses]

    def _tensor(self, item):
        name, array = item
        datatype = self.state.signature.inputs[name].datatype
        array = np.asarray(array, DTYPES[datatype])
        return Tensor(name, datatype, array.shape, to_bytes(array, datatype))


def spec(name, *dims, datatype="FP32", **fields):
    return TensorSpec(name, datatype, (-1, *dims), **fields)


def padded(function, *outputs, trims, value="0", x=spec("x", -1)):  # noqa: B008
    values = {"x": encode_element(value, x.datatype)}
    return NumpyEngine(function, [x], outputs, pad_values=values, trims=trims)


def ones(*lengths):
    return [{"x": np.ones((1, length))} for length in lengths]


@pytest.mark.parametrize("seed", range(40))
def test_padded_answers_equal_those_of_requests_that_ran_alone(seed):
    rng = np.random.default_rng(seed)
    datatype = list(DTYPES)[seed % len(DTYPES)]
    dims = [-1, *rng.choice([-1, 2], rng.integers(3)).tolist()]
    rng.shuffle(dims)

    def model(x, mask, bias=None):
        count = mask.sum(axis=tuple(range(1, mask.ndim)))[:, None]
        return {"same": x, "count": count if bias is None else count + bias}

    def request():
        rows = rng.integers(1, 4)
        shape = (rows, *(rng.integers(5) if size == -1 else size for size in dims))
        x = rng.integers(0, 2 if datatype == "BOOL" else 100, shape)
        bias = {"bias": rng.integers(9, size=(rows, 1))} if rng.random() < 0.3 else {}
        return {"x": x.astype("S") if datatype == "BYTES" else x, "mask": np.ones(shape), **bias}

    inputs = [spec("x", *dims, datatype=datatype), spec("mask", *dims)]
    engine = NumpyEngine(
        model,
        [*inputs, spec("bias", 1, optional=True)],
        [spec("same", *dims, datatype=datatype), spec("count", 1)],
        pad_values={"x": encode_element("1", datatype), "mask": encode_element("0", "FP32")},
        trims={"same": ("x",)},
    )
    batch = [request() for _ in range(6)]

    together = engine.infer(*batch)

    assert len(engine.runs) == len({"bias" in each for each in batch})
    for given, answer in zip(batch, together, strict=True):
        (alone,) = engine.infer(given)
        assert answer["same"].shape == given["x"].shape
        np.testing.assert_equal(answer, alone)


@pytest.mark.parametrize(
    ("datatype", "text", "expected"),
    [
        ("INT8", "-100", -100),
        ("UINT64", str(2**64 - 1), 2**64 - 1),
        ("FP16", "-inf", -np.inf),
        ("BF16", "-inf", 0xFF80),
        ("BF16", "1.5", 0x3FC0),
        ("BOOL", "true", True),
        ("BYTES", "<pad>", b"<pad>"),
        ("BYTES", "", b""),
    ],
)
def test_the_model_sees_the_pad_value(datatype, text, expected):
    x = spec("x", -1, datatype=datatype)
    engine = padded(lambda x: {"x": x}, x, trims={"x": ("x",)}, value=text, x=x)
    engine.infer(*ones(0, 2))
    assert engine.runs[0]["x"][0].tolist() == [expected] * 2


def test_nan_in_the_padding_of_an_output_is_no_finding():
    engine = padded(lambda x: {"y": x}, spec("y", -1), trims={"y": ("x",)}, value="nan")
    assert engine.infer(*ones(1, 3))[0]["y"].tolist() == [[1]]


@pytest.mark.parametrize("sources", [("x",), ("x", "x")])
def test_an_output_can_have_the_length_twice(sources):
    pairs = spec("y", 2, -1, -1)
    engine = padded(
        lambda x: {"y": np.ones((2, 2, *x.shape[1:] * 2), "f")}, pairs, trims={"y": sources}
    )
    assert [each["y"].shape for each in engine.infer(*ones(1, 3))] == [(1, 2, 1, 1), (1, 2, 3, 3)]


def test_a_variable_dimension_that_is_not_the_length_is_left_whole():
    wide = spec("y", -1, -1)
    engine = padded(lambda x: {"y": np.ones((*x.shape, 7), "f")}, wide, trims={"y": ("x",)})
    assert [each["y"].shape for each in engine.infer(*ones(1, 3))] == [(1, 1, 7), (1, 3, 7)]


def test_a_width_that_happens_to_be_the_padded_length_is_known_from_earlier_runs():
    wide = spec("y", -1, -1)
    engine = padded(lambda x: {"y": np.ones((*x.shape, 7), "f")}, wide, trims={"y": ("x",)})
    engine.infer(*ones(2))
    assert [each["y"].shape for each in engine.infer(*ones(1, 7))] == [(1, 1, 7), (1, 7, 7)]


def test_an_output_that_its_model_has_cut_keeps_its_other_dimension():
    engine = padded(None, spec("y", -1, -1), trims={"y": ("x",)})
    call = SimpleNamespace(inputs=[Tensor("x", "FP32", (1, 2), b"")], padded_shapes={"x": (1, 3)})
    index = trim_index(engine.state, call, "y", (1, 7, 2))
    assert np.ones((1, 7, 2))[tuple(index)].shape == (1, 7, 2)


@pytest.mark.parametrize(
    ("sources", "expected"), [(("x", "z"), (1, 1, 3)), (("z", "x"), (1, 3, 1)), (("z",), (1, 3, 3))]
)
def test_an_absent_optional_input_leaves_only_its_own_dimension_uncut(sources, expected):
    engine = NumpyEngine(
        lambda x: {"y": np.ones((2, 3, 3), "f")},
        [spec("x", -1), spec("z", -1, optional=True)],
        [spec("y", -1, -1)],
        pad_values=dict.fromkeys("xz", bytes(4)),
        trims={"y": sources},
    )
    assert engine.infer(*ones(1, 3))[0]["y"].shape == expected


def test_padding_and_trimming_go_through_reshape():
    x, y = spec("x", -1, reshape=(-1, 1, -1)), spec("y", -1, reshape=(-1, 1, -1))
    engine = padded(lambda x: {"y": x}, y, trims={"y": ("x",)}, x=x)
    assert [each["y"].shape for each in engine.infer(*ones(1, 3))] == [(1, 1), (1, 3)]
    assert engine.runs[0]["x"].shape == (2, 1, 3)


def test_an_output_that_cannot_be_trimmed_is_computed_again_without_padding():
    engine = padded(lambda x: {"y": x[:, ::2]}, spec("y", -1), trims={"y": ("x",)})
    assert [each["y"].tolist() for each in engine.infer(*ones(2, 4))] == [[[1]], [[1, 1]]]
    (finding,) = engine.worker.reported()
    assert finding.code == "batching_failed" and "CLEARSPAN_TRIM" in finding.hint


def test_the_members_of_a_failed_batch_run_again_without_padding():
    table = np.array([5, 6], "f")
    engine = padded(
        lambda x: {"y": table[x.astype(int)]}, spec("y", -1), trims={"y": ("x",)}, value="9"
    )
    short, bad = engine.infer(*ones(1), {"x": [[0, 7]]})
    assert (short["y"].tolist(), bad.code) == ([[6]], "execute_raised")


def ragged(function, output, **config):
    return NumpyEngine(function, [spec("x", -1, -1, ragged=True)], [output], config)


UNEVEN = [{"x": np.arange(6).reshape(2, 1, 3)}, {"x": np.ones((1, 0, 2))}, {"x": [[[7], [8]]]}]
SCATTER = [{"target_name": ["y"], "source_input": ["x"]}]


@pytest.mark.parametrize("datatype", ["INT32", "FP32"])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("BATCH_ELEMENT_COUNT", [6, 0, 2]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT", [6, 6, 8]),
        ("BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 6, 6, 8]),
        ("BATCH_MAX_ELEMENT_COUNT_AS_SHAPE", [0] * 6),
        ("BATCH_ITEM_SHAPE", [[1, 3], [1, 3], [0, 2], [2, 1]]),
        ("BATCH_ITEM_SHAPE_FLATTEN", [1, 3, 1, 3, 0, 2, 2, 1]),
    ],
)
def test_each_kind_of_batch_input_describes_the_flattened_input(kind, expected, datatype):
    entry = SCATTER[0] | {"kind": kind, "target_name": ["index"], "data_type": f"TYPE_{datatype}"}
    engine = ragged(lambda x, index: {"y": np.ones((4, 1), "f")}, spec("y", 1), batch_input=[entry])

    assert [len(each["y"]) for each in engine.infer(*UNEVEN)] == [2, 1, 1]

    (run,) = engine.runs
    assert run["x"].tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
    assert (run["index"].tolist(), run["index"].dtype) == (expected, DTYPES[datatype])


@pytest.mark.parametrize("batch", [UNEVEN, UNEVEN[:1]])
def test_a_batch_output_is_shared_out_in_the_shapes_of_its_source(batch):
    engine = ragged(lambda x: {"y": -x}, spec("y", -1, -1), batch_output=SCATTER)
    for given, answer in zip(batch, engine.infer(*batch), strict=True):
        np.testing.assert_array_equal(answer["y"], -np.array(given["x"], "f"), strict=True)


def test_a_batch_output_of_another_size_fails_only_the_request_that_caused_it():
    engine = ragged(lambda x: {"y": x[x != 3]}, spec("y", -1, -1), batch_output=SCATTER)
    bad, empty, good = engine.infer(*UNEVEN)
    assert "has 5 elements" in bad.message
    assert (empty["y"].shape, good["y"].tolist()) == ((1, 0, 2), [[[7], [8]]])


def test_a_flat_onnx_output_that_is_not_scattered_is_told_of_batch_output():
    engine = NumpyEngine(None, [spec("x", -1, ragged=True)], [spec("y", -1)])
    engine.ragged.flattened.add("x")
    flat = GraphTensor("FP32", (-1,))
    graph = Graph(inputs={"x": flat}, outputs={"y": flat}, optional={})
    (found,) = disagreements(engine.state.signature, graph, set(), engine.ragged)
    assert "`batch_output`" in found.hint


def test_a_flat_onnx_input_that_is_not_ragged_is_told_of_allow_ragged_batch():
    engine = NumpyEngine(None, [spec("x", -1)], [spec("y", -1)])
    engine.ragged.scattered["y"] = "x"
    flat = GraphTensor("FP32", (-1,))
    graph = Graph(inputs={"x": flat}, outputs={"y": flat}, optional={})
    (found,) = disagreements(engine.state.signature, graph, set(), engine.ragged)
    assert "`allow_ragged_batch: true`" in found.hint
