"""A `.pt2` from a GPU loads without that GPU. A CPU's file is relabelled to stand in for one."""

import io
import json
import zipfile

import numpy as np
import pytest

from clearspan_engines.torch.inspection import inspect_file
from clearspan_engines.torch.relocation import open_for_device
from harness import Client, Server, inp, out
from harness.gpus import ON_CPU
from harness.saved_models import SavedModel, config_json

torch = pytest.importorskip("torch", reason="needs PyTorch; run .ci/install/torch.sh")
pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.arange(6.0).reshape(2, 3)
ABSENT_GPU = 63


class Tied(torch.nn.Module):
    """It has each thing that names a device: weights, a buffer, a constant and arguments."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.tensor([1.0, 2, 3]))
        self.offset = torch.tensor([4.0, 5, 6])

    def forward(self, x):
        steps = torch.arange(3, device=x.device).to(x.device, torch.float32)
        return self.second(self.first(x)) * self.scale + self.offset + steps


MODULE = Tied().eval()


def relabelled(archive_bytes):
    """Return an archive, or a pickle's archive within one, as a GPU would have written it."""

    def on_gpu(value):
        is_device = value.get("type") == "cpu"
        return {"type": "cuda", "index": ABSENT_GPU} if is_device else value

    def pickled(text):
        return b"X" + len(text).to_bytes(4, "little") + text.encode()

    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive_bytes)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".json") and "extra" not in name:
                data = json.dumps(json.loads(data, object_hook=on_gpu))
            elif name.endswith(".pt"):
                data = relabelled(data)
            elif name.endswith("data.pkl"):
                data = data.replace(pickled("cpu"), pickled(f"cuda:{ABSENT_GPU}"))
            new.writestr(name, data)
    return result.getvalue()


@pytest.fixture(scope="module")
def cpu_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "model.pt2"
    program = torch.export.export(MODULE, (X,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, file, extra_files={"notes.json": 'made on "cuda", and not JSON'})
    return file


@pytest.fixture(scope="module")
def gpu_file(cpu_file):
    file = cpu_file.with_name("from_gpu.pt2")
    file.write_bytes(relabelled(cpu_file.read_bytes()))
    with pytest.raises((AssertionError, RuntimeError)):
        torch.export.load(file)
    return file


def test_it_is_served_on_the_cpu(gpu_file, tmp_path):
    config = "max_batch_size: 4\n" + inp("x", "FP32", [3]) + out("y", "FP32", [3]) + ON_CPU
    model = SavedModel("m", config, lambda folder: (folder / "model.pt2").hardlink_to(gpu_file))

    with Server(tmp_path, [model]) as server, Client(server, "grpc") as client:
        result = client.infer("m", {"x": X.numpy()})
        assert server.findings(model="m") == []

    np.testing.assert_allclose(result["y"], MODULE(X).detach(), rtol=1e-5)


def test_check_reads_it(gpu_file):
    assert inspect_file("m", gpu_file, config_json({"x": [3]}), completes=False) == []


def test_the_copy_for_another_gpu_names_only_that_one(gpu_file):
    with zipfile.ZipFile(open_for_device(torch, gpu_file, torch.device("cuda:1"))) as copy:
        contents = b"".join(map(copy.read, copy.namelist()))

    assert b'{"type": "cuda", "index": 1}' in contents
    assert f'"index": {ABSENT_GPU}'.encode() not in contents
    assert f"cuda:{ABSENT_GPU}".encode() not in contents


def test_a_file_that_names_no_other_gpu_is_not_copied(cpu_file, gpu_file):
    for file, device in ((cpu_file, "cpu"), (cpu_file, "cuda:1"), (gpu_file, f"cuda:{ABSENT_GPU}")):
        with open_for_device(torch, file, torch.device(device)) as stream:
            assert stream.name == str(file)
