"""What an ONNX file shows beside its config. Each fault has healthy graphs that resemble it."""

import random
import tracemalloc

import numpy as np
import onnx
import pytest

from clearspan_engines.onnx.inspection import inspect_file
from clearspan_engines.onnx.model_file import read_model
from clearspan_engines.sdk.inspection import CannotInspect
from harness.saved_models import config_json, graph

CONSTANTS = """<int64[3] one_row = {1, 3, 4}, int64[2] joined = {1, -1}, int64[3] free = {-1, 3, 4},
    int64[3] copied = {0, 3, 4}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] open = {-1},
    int64[2] last_two = {-1, -2}, int64 first = {0}, float[12] w = {1,2,3,4,5,6,7,8,9,10,11,12},
    float half = {0.5}, float never = {0}, bool on = {1}, bool off = {0}, int64[1] two = {2}>"""
RECURRENT = "h = Reshape(x, free)  t = Transpose<perm = [1, 0, 2]>(h)  r = LSTM(t, w, w)"


def model_of(body, rows="N"):
    return graph(f"(float[{rows}, 12] x) => (float[N, 12] y) {CONSTANTS} {{ {body} }}")


@pytest.fixture
def inspect(tmp_path):
    def run(model, config=None):
        onnx.save(model_of(model) if isinstance(model, str) else model, tmp_path / "model.onnx")
        return inspect_file("m", tmp_path, config or config_json({"x": [12]}), completes=True)

    return run


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("y = Reshape(x, one_row)", "[1, 3, 4]"),
        ("t = Constant<value = int64[2] {1, 12}>()  h = Relu(x)  y = Reshape(h, t)", "[1, 12]"),
        ("t = Constant<value_ints = [2, 12]>()  y = Reshape(x, t)", "[2, 12]"),
        ("h = Mul(w, x)  t = Transpose(h)  y = Reshape(t, one_row)", "[1, 3, 4]"),
        ("h = Reshape(x, joined)  y = Relu(h)", "[1, -1]"),
        ("t = Concat<axis = 0>(one, open)  y = Reshape(x, t)", "[1, -1]"),
        ("y = Flatten<axis = 0>(x)", "[1, -1]"),
        ("h = Reshape(x, free)  m = ReduceMean(h, last_two)  y = Reshape(m, one)", "[1]"),
        ("s = Shape(x)  h = Reshape(x, s)  y = Reshape(h, one_row)", "[1, 3, 4]"),
        ("s = Shape(x)  h = Resize(x, , , s)  y = Reshape(h, one_row)", "[1, 3, 4]"),
        (f"{RECURRENT}  s = Squeeze(r, one)  y = Reshape(s, one_row)", "[1, 3, 4]"),
    ],
)
def test_a_reshape_that_fixes_the_batch_is_flagged(inspect, body, target):
    (flaw,) = inspect(body)
    assert flaw.code.name == "batch_size_fixed"
    assert f"reshapes the batch to {target}" in flaw.message


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, free)",
        "y = Reshape(x, copied)",
        "b = Reshape(w, joined)  c = Reshape(w, one_row)  y = Add(x, b)",
        "s = Shape(x)  n = Gather(s, first)  r = Reshape(n, one)  y = Relu(x)",
        "h = Reshape(x, joined)  r = Relu(h)  s = Shape(x)  y = Reshape(r, s)",
        "m = ReduceMean(x, zero)  r = Reshape(m, one_row)  y = Relu(x)",
        "m = ReduceMax(x)  r = Reshape(m, one)  y = Div(x, r)",
        "g = Gather(x, first)  r = Reshape(g, one_row)  y = Relu(x)",
        "g = Slice(x, zero, one, zero)  r = Reshape(g, one_row)  y = Relu(x)",
        "t = Transpose<perm = [1, 0]>(x)  c = MatMul(t, x)  r = Reshape(c, one_row)  y = Relu(x)",
        f"{RECURRENT}  m = ReduceMean(r, two)  y = Reshape(m, one_row)",
        "q, scale, z = DynamicQuantizeLinear(x)  r = Reshape(scale, one)  y = Mul(x, r)",
    ],
)
def test_other_reshapes_are_not(inspect, body):
    assert inspect(body) == []


@pytest.mark.parametrize("max_batch_size", [0, 1])
def test_one_row_is_enough_for_a_model_that_does_not_batch(inspect, max_batch_size):
    config = config_json({"x": [12] if max_batch_size else [1, 12]}, max_batch_size=max_batch_size)
    assert inspect("y = Reshape(x, one_row)", config) == []
    assert inspect(model_of("y = Relu(x)", rows=1), config) == []


def test_an_input_with_one_row_is_flagged_in_place_of_its_reshapes(inspect):
    (flaw,) = inspect(model_of("y = Reshape(x, one_row)", rows=1))
    assert "first dimension of input `x` at 1" in flaw.message


def test_a_config_that_would_be_completed_to_batch_counts(inspect):
    (flaw,) = inspect("y = Reshape(x, one_row)", config_json({}, (), max_batch_size=0))
    assert "`max_batch_size: 4`" in flaw.message


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("y = Dropout(x, half, on)", "dropout"),
        ("t = Constant<value = bool {1}>()  y = Dropout(x, , t)", "dropout"),
        ("y, m, v = BatchNormalization<training_mode = 1>(x, w, w, w, w)", "normalization"),
        ("y = Dropout(x, half, off)", None),
        ("y = Dropout(x, never, on)", None),
        ("y = Dropout(x, half)", None),
        ("y = BatchNormalization<training_mode = 0>(x, w, w, w, w)", None),
        ("a = ReduceMean(x, zero)  y, m, v = BatchNormalization<training_mode=1>(x,w,w,a,a)", None),
    ],
)
def test_training_mode_is_flagged_where_it_changes_answers(inspect, body, kind):
    found = [(flaw.code.name, f"with {kind} in" in flaw.message) for flaw in inspect(body)]
    assert found == ([("training_mode", True)] if kind else [])


def test_a_mode_that_requests_choose_is_not_fixed(inspect):
    assert inspect("y = Dropout(x, half, on)", config_json({"x": [12], "on": [1]})) == []


def test_weights_are_not_read(tmp_path):
    model = model_of("y = Relu(x)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1 << 21, "f"), "big"))
    onnx.save(model, tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        assert read_model(tmp_path / "model.onnx").initializers["big"] == ()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else(tmp_path):
    whole = model_of("h = Dropout(x, half, on)  y = Reshape(h, one_row)").SerializeToString()
    chance, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "model.onnx").write_bytes(data)
        try:
            inspect_file("m", tmp_path, config_json({"x": [12]}), completes=True)
        except CannotInspect:
            refused += 1
    assert 0 < refused < 300
