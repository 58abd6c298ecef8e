"""examples/vision, with the real ResNet-18."""

import runpy

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from harness import examples, rejected, strings

torch = pytest.importorskip("torch", reason="needs PyTorch; run .ci/install/torch.sh")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return examples.downloaded("vision", tmp_path_factory.mktemp("example"))


@pytest.fixture(scope="module")
def server(folder):
    with examples.serve(folder) as server:
        yield server


@pytest.mark.parametrize("rows", [1, 3])
def test_logits_match_pytorch_called_directly(folder, client, rows):
    from safetensors.torch import load_file

    network = runpy.run_path(folder / "resnet.py")["ResNet18"]().eval()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    pixels = np.random.default_rng(rows).normal(size=(rows, 3, 224, 224)).astype(np.float32)
    with torch.inference_mode():
        expected = network(torch.from_numpy(pixels)).numpy()
    logits = client.infer("resnet18", {"pixels": pixels})["logits"]
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def draw_clock():
    picture = Image.new("RGB", (400, 320), "tan")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((60, 20, 340, 300), "white", "black", 10)
    for hour in range(1, 13):
        place = (200 + 108 * np.sin(hour * np.pi / 6), 160 - 108 * np.cos(hour * np.pi / 6))
        pen.text(place, str(hour), "black", anchor="mm", font_size=30)
    pen.line([(150, 125), (200, 160), (275, 110)], "black", 6)
    return picture


def test_the_client_names_what_is_in_a_picture(folder, server):
    draw_clock().save(folder / "picture.png")
    run = examples.run_script(
        folder, "client.py", "picture.png", "--address", server.address["grpc"]
    )
    assert run.stdout.splitlines()[1].endswith(" clock"), run.stdout + run.stderr
    assert server.findings(model="resnet18") == []


def test_a_file_that_is_no_picture_is_the_clients_fault(client):
    with rejected(400, "INVALID_ARGUMENT", naming="not a readable JPEG"):
        client.infer("classify", {"IMAGE": strings([[b"GIF89a"]])})


def test_its_own_tests_pass(folder):
    examples.assert_own_tests_pass(folder)
