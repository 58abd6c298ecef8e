"""examples/embeddings, with the real MiniLM."""

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from harness import examples, strings

SENTENCES = ["Hi", "Der Zug fährt um zwölf.", "", "A long sentence, over and over again. " * 8]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return examples.downloaded("embeddings", tmp_path_factory.mktemp("example"))


@pytest.fixture(scope="module")
def server(folder):
    with examples.serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    """Each sentence alone and unpadded, through the libraries, with a plain mean."""
    tokenizer = Tokenizer.from_file(str(folder / "models/tokenizer/1/tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(folder / "models/minilm/1/model.onnx")
    rows = []
    for sentence in SENTENCES:
        ids = np.array([[id for id in tokenizer.encode(sentence).ids if id]])  # 0 is padding
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        rows.append(mean / np.linalg.norm(mean))
    return np.stack(rows)


def test_embeddings_match_onnx_runtime_called_directly(client, expected):
    texts = strings([[sentence.encode()] for sentence in SENTENCES])
    embeddings = client.infer("embeddings", {"TEXT": texts})["EMBEDDING"]
    np.testing.assert_allclose(embeddings, expected, atol=1e-4, rtol=0)


def test_sentences_sent_apart_share_batches_and_keep_their_embeddings(
    server, grpc_client, expected
):
    before = server.statistics("minilm")["execution_count"]
    texts = [strings([[sentence.encode()]]) for sentence in SENTENCES * 8]
    replies = [grpc_client.submit("embeddings", {"TEXT": text}) for text in texts]
    embeddings = np.concatenate([reply.result()["EMBEDDING"] for reply in replies])
    np.testing.assert_allclose(embeddings, np.tile(expected, (8, 1)), atol=1e-4, rtol=0)
    assert server.statistics("minilm")["execution_count"] - before < len(texts)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_ranks_by_meaning_and_names_its_trace(folder, server, protocol):
    options = ["--protocol", protocol, "--address", server.address[protocol]]
    lines = examples.run_script(folder, "client.py", *options).stdout.splitlines()
    assert "I forgot my login" in lines[1] and "The train" in lines[3]
    spans = server.trace(lines[-1].split()[-1])["spans"]
    models = {span["attributes"].get("clearspan.model") for span in spans}
    assert models >= {"embeddings", "tokenizer", "minilm", "pooling"}
    assert server.findings() == []


def test_its_own_tests_pass(folder):
    examples.assert_own_tests_pass(folder)
