"""Reranking, scoring and transcription, on real models."""

import subprocess

import pytest

from harness.needs import program
from harness.openapi import Contract

from .support import (
    RERANKING_MODEL,
    SPEECH_MODEL,
    downloaded,
    engine_spans,
    serving,
    vllm_model,
    vllm_python,
)

QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France."]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    vllm_python()
    models = [
        vllm_model("ranker", downloaded(RERANKING_MODEL)),
        vllm_model("whisper", downloaded(SPEECH_MODEL)),
    ]
    with serving(tmp_path_factory.mktemp("tasks"), models) as (server, failed):
        assert failed == {}, server.log()[-4000:]
        yield server


@pytest.fixture
def speech(tmp_path):
    file = tmp_path / "speech.wav"
    subprocess.run(
        [program("espeak-ng"), "-s130", "-w", file, "Good morning, everyone."], check=True
    )
    return file


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_the_relevant_document_is_ranked_first(server, path):
    body = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}
    reply = server.http.post(path, json=body).json()

    assert [result["index"] for result in reply["results"]] == [1, 0]
    spans = engine_spans(server, reply["id"])
    assert spans.keys() == {"embed", "tokenize", "queue", "pool"}
    facts = spans["embed"]["attributes"]
    assert facts["gen_ai.usage.input_tokens"] == reply["usage"]["total_tokens"]


def test_the_relevant_document_scores_highest(server):
    body = {"model": "ranker", "queries": QUERY, "documents": DOCUMENTS}
    reply = server.http.post("/score", json=body).json()

    unrelated, relevant = (item["score"] for item in reply["data"])
    assert relevant > unrelated
    assert server.trace(reply["id"])["status"] == "ok"


def test_each_text_is_classified(server):
    reply = server.http.post("/classify", json={"model": "ranker", "input": DOCUMENTS}).json()

    assert [item["index"] for item in reply["data"]] == [0, 1]
    assert server.trace(reply["id"])["findings"] == []


def test_speech_is_translated(server, speech):
    form = {"model": "whisper", "language": "en", "temperature": "0"}
    files = {"file": speech.read_bytes()}
    reply = server.http.post("/v1/audio/translations", data=form, files=files)

    assert "morning" in reply.json()["text"].lower()


def test_speech_is_transcribed_whole_and_streamed(server, openai_client, speech):
    request = {"model": "whisper", "file": speech, "language": "en", "temperature": 0}
    whole = openai_client.audio.transcriptions.with_raw_response.create(**request)
    chunks = openai_client.audio.transcriptions.create(**request, stream=True)

    assert "morning" in whole.parse().text.lower()
    assert (
        "".join(c.choices[0]["delta"]["content"] for c in chunks).strip()
        == whole.parse().text.strip()
    )
    facts = engine_spans(server, whole.headers["x-span-id"])["generate"]["attributes"]
    assert facts["gen_ai.operation.name"] == "transcription"


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        ({"json": {"model": "whisper"}}, "malformed_request", "multipart/form-data"),
        ({"data": {"model": "whisper"}, "files": {"file": b"no audio"}}, "prompt_refused", "audio"),
        ({"data": {"model": "whisper"}, "files": {"other": b""}}, "prompt_refused", "`file`"),
        ({"data": {"model": "ranker"}, "files": {"file": b""}}, "prompt_refused", "not support"),
    ],
)
def test_a_bad_upload_is_refused_with_its_cause(server, request_, code, words):
    reply = server.http.post("/v1/audio/transcriptions", **request_)

    assert (reply.status_code, reply.json()["error"]["code"]) == (400, code), reply.text
    assert words in reply.json()["error"]["message"]


def test_the_replies_are_as_the_openapi_document_says(server, speech):
    contract = Contract(server.http.get("/openapi.json").json())
    audio = {"files": {"file": speech.read_bytes()}}
    calls = [
        ("/rerank", {"json": {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}}),
        ("/score", {"json": {"model": "ranker", "queries": QUERY, "documents": DOCUMENTS}}),
        ("/classify", {"json": {"model": "ranker", "input": QUERY}}),
        ("/v1/audio/transcriptions", audio | {"data": {"model": "whisper"}}),
        ("/v1/audio/translations", audio | {"data": {"model": "whisper", "stream": "true"}}),
    ]
    for path, request in calls:
        assert contract.check(server.http.post(path, **request)).status_code == 200, path
