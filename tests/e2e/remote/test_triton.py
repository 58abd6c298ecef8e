"""The real Triton as a remote step."""

import pytest

from harness import Server, ensemble, ints, probe, rejected, scale, step
from harness.needs import triton_command
from harness.remotes import EACH, NUMBERS, model_spans, remote

ON_TRITON = [scale("double", 2), probe("probe"), EACH]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    command, flags = triton_command(), ["--exit-timeout-secs", "1"]
    with Server(tmp_path_factory.mktemp("triton"), ON_TRITON, flags, command=command) as triton:
        assert triton.http.get("/v2").json()["name"] == "triton"
        yield triton


@pytest.fixture(scope="module")
def server(tmp_path_factory, triton):
    models = [
        *(remote(model.name, [triton]) for model in ON_TRITON),
        scale("triple", 3),
        *(
            ensemble(
                f"after_{first}",
                NUMBERS,
                step(first, {"IN": "IN"}, {"OUT": "between"}),
                step("triple", {"IN": "between"}, {"OUT": "OUT"}),
            )
            for first in ("double", "each")
        ),
    ]
    with Server(tmp_path_factory.mktemp("gateway"), models) as server:
        yield server


def test_it_gives_right_answers_and_appears_in_the_trace(server, triton, client):
    result = client.infer("after_double", {"IN": ints([1, 2])}, request_id="through")

    _, double, triple = (span["attributes"] for span in model_spans(server.trace("through")))
    assert result.lists() == {"OUT": [6, 12]}
    assert double["clearspan.model.instance"] == triton.address["grpc"]
    assert double["clearspan.served_by"] == [{"model": "double", "version": "1", "hash": ""}]
    assert triple["clearspan.inputs"][0]["producer"] == "double"


@pytest.mark.parametrize("values", [[], [1], list(range(30))])
def test_it_streams(stream, values):
    stream.send("after_each", {"IN": ints(values)})

    assert [m.outputs["OUT"] for m in stream.finish()] == [[3 * value] for value in values]


def test_a_stream_names_the_version_that_served_it(server, stream):
    stream.send("each", {"IN": ints([1, 2])}, id="streamed")
    stream.finish()

    (each,) = (span["attributes"] for span in model_spans(server.trace("streamed")))
    assert each["clearspan.served_by"] == [{"model": "each", "version": "1", "hash": ""}]


def test_its_errors_keep_their_status_and_text(client, stream):
    with rejected(400, "INVALID_ARGUMENT", naming="asked to fail"):
        client.infer("probe", {"IN": ints([1])}, parameters={"fail": "INVALID_ARG"})

    stream.send("each", {"IN": ints([1, -1])})
    assert "negative" in stream.finish()[-1].error


@pytest.mark.parametrize("model", ["probe", "each"])
def test_cancellation_reaches_it(stream, gate, model):
    stream.send(model, {"IN": ints([1])}, gate.parameters)
    gate.wait_for("entered")

    stream.call.cancel()

    assert gate.wait_for("cancelled")
