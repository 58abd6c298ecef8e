"""The gateway's side of a model that takes OpenAI requests whole. A Python model stands in."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from clearspan_engines.protocol import llm
from harness import DECOUPLED, Server, ensemble, scale, step, wait_until
from harness.openai_models import llm_config, whole_request_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [whole_request_model("llm"), scale("scale", 2)]
    with Server(tmp_path_factory.mktemp("whole"), models) as server:
        yield server


def ask(server, type, pieces, **headers):
    # `model` is left out, since only one model serves this API.
    return server.http.post("/tokenize", json={"type": type, "pieces": pieces}, headers=headers)


def test_the_pieces_of_a_whole_reply_are_joined_and_compressed(server):
    reply = ask(server, "text/vtt", ["a" * 200_000, "b"], **{"accept-encoding": "gzip"})

    assert reply.text == "a" * 200_000 + "b"
    assert (reply.headers["content-type"], reply.headers["content-encoding"]) == (
        "text/vtt",
        "gzip",
    )


def test_an_ensemble_streams_though_it_drops_its_steps_content_type(tmp_path, gate):
    maps = ({name: name for name in tensors} for tensors in (llm.INPUTS, llm.OUTPUTS))
    wrapper = ensemble("wrapper", llm_config().replace(DECOUPLED, ""), step("llm", *maps))
    body = {"model": "wrapper", "type": "text/event-stream", "pieces": ["data: {}\n\n"]}
    with Server(tmp_path / "server", [whole_request_model("llm"), wrapper]) as server:
        whole = server.http.post("/v1/responses", json=body | {"pieces": ["{}"]})
        with server.http.stream("POST", "/v1/responses", json=body | {"gate": gate.path}) as reply:
            first = next(reply.iter_text())
            gate.open()

    assert (whole.headers["content-type"], whole.text) == ("application/json", "{}")
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert first == "data: {}\n\n"


def test_a_models_content_type_cannot_add_a_header(server):
    reply = ask(server, "text/plain\r\nx-injected: 1", ["{}"])

    assert reply.headers["content-type"] == "application/json"
    assert "x-injected" not in reply.headers


@pytest.mark.parametrize("last", ["data: [DONE]\n\n", "event: response.completed\ndata: {}\n\n"])
def test_a_client_that_hangs_up_at_the_last_event_has_not_cancelled(server, gate, last):
    body = {"type": "text/event-stream", "pieces": [last], "gate": gate.path}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (gate.wait_for("entered"), gate.open()))
        with server.http.stream("POST", "/v1/responses", json=body) as reply:
            assert next(reply.iter_text()) == last

    trace = wait_until(lambda: server.trace(reply.headers["x-span-id"]), "it is stored")
    assert trace["status"] == "ok"


@pytest.mark.parametrize("size", [10, 5 << 20])
def test_a_form_finds_its_model_after_the_file(server, size):
    files = {"file": ("a.wav", b"\xff\r\n" * (size // 3)), "model": (None, "llm")}
    reply = server.http.post("/v1/audio/transcriptions", files=files)
    unknown = server.http.post("/v1/audio/transcriptions", files=files | {"model": (None, "no")})

    assert reply.text.startswith("/v1/audio/transcriptions|multipart/form-data; boundary=")
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "unknown_model")
