"""Each Python step alone, and then the whole ensemble on a server."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clearspan.testing import FindingError

needs_download = pytest.mark.skipif(
    not (Path(__file__).parent / "models/resnet18/1/model.pt2").exists(),
    reason="run download.py first",
)


def png(mode, size, colour):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def preprocess(clearspan_model):
    return clearspan_model("models/preprocess")


@pytest.mark.parametrize(
    ("mode", "size"), [("RGB", (640, 480)), ("L", (20, 900)), ("RGBA", (1, 1))]
)
def test_any_picture_becomes_a_normalised_square(preprocess, mode, size):
    pixels = preprocess.infer({"IMAGE": [[png(mode, size, "white")]]})["pixels"]
    assert pixels.shape == (1, 3, 224, 224)
    np.testing.assert_allclose(pixels[0, :, 100, 100], [2.249, 2.429, 2.64], atol=1e-3)


def test_a_bad_file_fails_only_its_own_request(preprocess):
    requests = [{"IMAGE": [[b"GIF89a"]]}, {"IMAGE": [[png("RGB", (8, 8), "red")]]}]
    bad, good = preprocess.infer_batch(requests, return_errors=True)
    assert isinstance(bad, FindingError) and bad.finding.status == "INVALID_ARG"
    assert good["pixels"].shape == (1, 3, 224, 224)


@needs_download
def test_the_likeliest_class_comes_first(clearspan_model):
    logits = np.zeros((1, 1000), np.float32)
    logits[0, :2] = 500, 501  # These would overflow a plain softmax.
    outputs = clearspan_model("models/top_classes").infer({"logits": logits})
    assert outputs["LABELS"][0, :2].tolist() == [b"goldfish", b"tench"]
    np.testing.assert_allclose(outputs["PROBABILITIES"][0, :2], [0.731, 0.269], atol=1e-3)


@needs_download
def test_a_picture_gets_the_same_classes_alone_and_in_a_batch(clearspan_server):
    server = clearspan_server("models")
    red, blue = ([png("RGB", (300, 200), colour)] for colour in ("red", "blue"))
    alone = server.infer("classify", {"IMAGE": [red]})
    together = server.infer("classify", {"IMAGE": [blue, red]})
    assert together["LABELS"][1].tolist() == alone["LABELS"][0].tolist()
    np.testing.assert_allclose(together["PROBABILITIES"][1], alone["PROBABILITIES"][0], atol=1e-4)
