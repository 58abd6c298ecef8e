"""Each Python step alone, and then the whole ensemble on a server."""

from pathlib import Path

import numpy as np
import pytest

from clearspan.testing import FindingError

needs_download = pytest.mark.skipif(
    not (Path(__file__).parent / "models/minilm/1/model.onnx").exists(),
    reason="run download.py first",
)
VECTORS = np.random.default_rng(0).normal(size=(1, 3, 384)).astype(np.float32)


@pytest.fixture(scope="module")
def pooling(clearspan_model):
    return clearspan_model("models/pooling")


@pytest.fixture(scope="module")
def tokenizer(clearspan_model):
    return clearspan_model("models/tokenizer")


def test_pooling_gives_the_unit_mean_of_the_tokens_without_the_padding(pooling):
    outputs = pooling.infer({"token_vectors": VECTORS, "attention_mask": [[1, 1, 0]]})
    mean = VECTORS[0, :2].mean(axis=0)
    np.testing.assert_allclose(outputs["EMBEDDING"][0], mean / np.linalg.norm(mean), atol=1e-6)


def test_pooling_needs_at_least_one_token(pooling):
    """No assertion looks for the NaN. The kit finds it, as the server would."""
    with pytest.raises(FindingError, match="nan_output"), pytest.warns(RuntimeWarning):
        pooling.infer({"token_vectors": VECTORS, "attention_mask": [[0, 0, 0]]})


@needs_download
def test_sentences_are_padded_to_the_longest_of_their_request(tokenizer):
    outputs = tokenizer.infer({"TEXT": [["Hi"], ["word " * 20]]})
    assert outputs["input_ids"].shape == (2, 22)
    assert outputs["attention_mask"].sum(axis=1).tolist() == [3, 22]  # Two mark the ends.


@needs_download
def test_a_long_text_is_cut(tokenizer):
    assert tokenizer.infer({"TEXT": [["word " * 1000]]})["input_ids"].shape == (1, 256)


@needs_download
def test_sentences_of_like_meaning_are_close(clearspan_server):
    server = clearspan_server("models")
    texts = [["How do I reset my password?"], ["I forgot my login."], ["The train leaves at noon."]]
    question, like, unlike = server.infer("embeddings", {"TEXT": texts})["EMBEDDING"]
    assert question @ like > question @ unlike + 0.3
