"""The checksums by which a replay is compared with its original."""

from clearspan.storage.captures import Answers
from clearspan_engines.protocol.tensors import Tensor, pack_elements


def checksums(*pieces):
    answers = Answers()
    for piece in pieces:
        answers.add([Tensor("openai_response", "BYTES", (1,), pack_elements([piece]))])
    return answers.checksums


def test_an_openai_reply_is_compared_without_its_ids_its_times_and_its_cuts():
    original = checksums(b'{"id":"a","created":1,"text":"x"}', b"[DONE]")

    assert checksums(b'{"id":"bb","created":22,"text":"x"}[DONE]') == original
    assert checksums(b'{"id":"a","created":1,"text":"y"}', b"[DONE]") != original
