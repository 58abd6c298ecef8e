"""What real PyTorch files show beside their configs. They are read here, with no server."""

import zipfile
from typing import NamedTuple

import pytest

from clearspan_engines.sdk.inspection import CannotInspect
from clearspan_engines.torch.hints import load_hint, run_hint
from clearspan_engines.torch.inspection import inspect_file
from harness.fake_worker import FakeWorker
from harness.saved_models import config_json

torch = pytest.importorskip("torch", reason="needs PyTorch; run .ci/install/torch.sh")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = torch.ones(2, 3, 4)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.ones(12))

    def forward(self, x):
        return self.function(x, self.w)


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, layers, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5)


class DropsInTraining(nn.Module):
    def forward(self, x):
        if self.training:
            x = functional.dropout(x, 0.5)
        return x.view(1, 12) if x.size(0) == 1 else x.flatten(1)


class AdaptiveInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("dummy", torch.ones(3))

    def forward(self, x):
        mean, variance = self.dummy.repeat(x.size(0)), self.dummy.repeat(x.size(0))
        return functional.batch_norm(x.view(1, -1, 4), mean, variance, training=True).view(x.shape)


class Detection(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor


class Detector(nn.Module):
    def forward(self, image, mask):
        return Detection(image * mask, mask)


class ByKey(nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return {"y": inputs["x"].view(1, -1)}


@pytest.fixture
def inspect(tmp_path):
    def run(how, module, config=None, example=(BATCH,)):
        file = tmp_path / "model"
        if how in ("trace", "script"):
            traces = how == "trace"
            made = torch.jit.trace(module, example, check_trace=False) if traces else module
            torch.jit.script(made).save(file)
        else:
            shapes = [{0: torch.export.Dim.AUTO}] * len(example) if how == "export" else None
            torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), file)
        flaws = inspect_file("m", file, config or config_json({"x": [3, 4]}), completes=True)
        return [f"{flaw.code.name}: {flaw.message}" for flaw in flaws]

    return run


@pytest.mark.parametrize("how", ["trace", "export"])
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: nn.Sequential(nn.Dropout()), "dropout"),
        (lambda: nn.Sequential(nn.BatchNorm1d(3)), "normalization"),
        (lambda: Recurrent(2), "dropout"),
    ],
)
def test_training_mode_is_flagged_and_the_same_module_in_eval_mode_is_not(inspect, how, make, kind):
    (found,) = inspect(how, make(), config_json({"x": [3, 4]}, max_batch_size=0))
    assert found.startswith(f"training_mode: model `m` was exported with {kind} in")
    assert inspect(how, make().eval(), config_json({"x": [3, 4]}, max_batch_size=0)) == []


@pytest.mark.parametrize("how", ["trace", "export", "script"])
def test_layers_that_are_the_same_in_both_modes_are_quiet(inspect, how):
    layers = nn.Dropout(0.0), nn.BatchNorm1d(3, track_running_stats=False), nn.InstanceNorm1d(3)
    config = config_json({"x": [3, 4]}, max_batch_size=0)
    assert inspect(how, nn.Sequential(*layers, Recurrent(1)), config) == []


@pytest.mark.parametrize("how", ["trace", "export", "script"])
def test_adaptive_instance_normalization_is_not_taken_for_training_mode(inspect, how):
    assert inspect(how, AdaptiveInstanceNorm().eval()) == []


def test_a_scripted_module_is_flagged_only_for_what_eval_cannot_mend(inspect):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    mended = nn.Sequential(
        nn.Dropout(), nn.BatchNorm1d(3), Recurrent(2), encoder, DropsInTraining()
    )
    assert inspect("script", mended) == []
    assert inspect("script", AlwaysDrops())[0].startswith("training_mode")


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (lambda x, w: x.relu().view(1, 12) * w, "[1, 12]"),
        (lambda x, w: functional.linear(x.reshape(1, -1), w[None]), "[1, -1]"),
        (lambda x, w: x[:, 0].view(1, x.size(2)), "[1, ?]"),
        (lambda x, w: x.transpose(0, 1).reshape(3, 1, 4), "[3, 1, 4]"),
        (lambda x, w: x.view(x.size(0), 12) * w.view(1, 12), None),
        (lambda x, w: x.view(-1, 12), None),
        (lambda x, w: x.view(1, -1).relu().view(x.shape), None),
        (lambda x, w: x - x.mean(0).view(1, 3, 4), None),
        (lambda x, w: x - x[0].view(1, 3, 4), None),
        (lambda x, w: x / x.max().view(1), None),
    ],
)
def test_a_traced_reshape_is_flagged_only_if_it_fixes_the_batch(inspect, function, target):
    found = inspect("trace", Applying(function), example=(BATCH[:1],))
    assert [f"reshapes the batch to {target}" in each for each in found] == [True] * bool(target)


def test_the_batch_is_followed_through_dicts(inspect):
    assert inspect("script", ByKey())[0].startswith("batch_size_fixed")


def test_an_export_with_no_dynamic_batch_is_flagged_if_the_config_batches(inspect):
    assert "input `x` at 2" in inspect("static export", nn.ReLU())[0]
    assert inspect("static export", nn.ReLU(), config_json({"x": [3, 4]}, max_batch_size=0)) == []
    assert inspect("export", nn.ReLU()) == []


@pytest.mark.parametrize("how", ["trace", "export", "script"])
def test_inputs_in_each_others_place_are_flagged(inspect, how):
    class Masked(nn.Module):
        def forward(self, image, mask):
            return image - mask

    def with_inputs(*names):
        config = config_json({name: [3, 4] for name in names})
        return inspect(how, Masked(), config, (BATCH, BATCH.clone()))

    assert "input `mask__0` to argument `image`" in with_inputs("mask__0", "image__1")[0]
    assert with_inputs("mask__1", "image__0") == []
    assert with_inputs("image__0")[0].startswith("load_failed")


def test_outputs_are_compared_with_the_fields_of_a_named_tuple(inspect):
    def with_outputs(*names):
        return inspect("script", Detector(), config_json({"image": [1], "mask": [1]}, names))

    assert "output `scores` to result `boxes`" in with_outputs("scores", "boxes")[0]
    assert with_outputs("scores__1", "boxes__0") == with_outputs("OUTPUT__0", "OUTPUT__1") == []


def test_a_checkpoint_cannot_be_inspected(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    with pytest.raises(CannotInspect, match="checkpoint"):
        inspect_file("m", tmp_path / "model.pt", {}, completes=True)


def test_an_operator_from_another_package_gets_no_advice_on_versions(tmp_path):
    torch.jit.trace(nn.ReLU(), BATCH).save(tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as old:
        entries = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as new:
        for name, data in entries.items():
            is_code = name.endswith(".py")
            new.writestr(name, data.replace(b"torch.relu", b"ops.mine.relu") if is_code else data)
    (tmp_path / "libmine.so").touch()
    with pytest.raises(RuntimeError) as caught:
        torch.jit.load(tmp_path / "model.pt")

    hint = load_hint(str(caught.value), FakeWorker(directory=str(tmp_path)).reporter.load, "2")

    assert "torch.ops.load_library" in hint
    assert hint.endswith("there is m/libmine.so")


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: nn.Linear(4, 4)(BATCH.double()), "`data_type`"),
        (lambda: nn.Embedding(4, 4)(BATCH), "`data_type`"),
        (lambda: BATCH.view(1, 12), "x.size(0)"),
    ],
)
def test_a_failed_run_gets_the_hint_for_its_error(run, words):
    with pytest.raises(RuntimeError) as caught:
        run()
    assert words in run_hint(str(caught.value), 4)
