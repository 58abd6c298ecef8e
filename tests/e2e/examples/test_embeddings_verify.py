"""`clearspan verify` on examples/embeddings, with the real MiniLM."""

import json
import random
import shutil

import pytest

from harness import Client, Server, examples, strings

WORDS = ["reset", "my", "password", "the", "train", "leaves", "at", "noon", "Zug", "fährt", "?"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = examples.downloaded("embeddings", tmp_path_factory.mktemp("example"))
    (folder / "repository").symlink_to("models")
    rng = random.Random(0)
    with Server(folder, [], ["--capture", "all"]) as server:
        with Client(server, "grpc") as client:
            for _ in range(40):
                rows = range(rng.randint(2, 3))  # The shorter sentences of a request are padded.
                texts = [
                    [" ".join(rng.choices(WORDS, k=rng.randint(1, 40))).encode()] for _ in rows
                ]
                client.infer("embeddings", {"TEXT": strings(texts)})
        yield server


@pytest.fixture(scope="module")
def copy(server, tmp_path_factory):
    return shutil.copytree(server.repository, tmp_path_factory.mktemp("copy") / "models")


def verify(server, candidate, *flags):
    result = server.cli(
        "verify", "--model=embeddings", f"--candidate={candidate}", "--json", *flags
    )
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


@pytest.mark.parametrize(
    "concurrency", [8, *(pytest.param(1, marks=pytest.mark.slow) for _ in range(10))]
)
def test_an_unchanged_copy_passes(server, copy, concurrency):
    status, report = verify(server, copy, f"--concurrency={concurrency}")

    assert (status, report["compared"], report["different"], report["notes"]) == (0, 40, 0, [])


def test_pooling_that_forgets_the_mask_is_named(server, tmp_path):
    file = shutil.copytree(server.repository / "pooling", tmp_path / "pooling") / "1/model.py"
    file.write_text(file.read_text().replace(" * mask[..., None].astype(np.float32)", ""))

    status, report = verify(server, tmp_path / "pooling")

    first = report["first_divergence"]
    assert (status, first["model"], first["tensor"]) == (1, "pooling", "EMBEDDING")
    assert len(report["divergences"]) == 1 and report["different"] > 30
