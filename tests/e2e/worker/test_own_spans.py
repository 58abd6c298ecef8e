"""A model's own OpenTelemetry spans land in its requests' traces."""

from harness import NUMBERS, Server, Stream, ints, python_model, wait_until
from harness.spans import spans_named

ANSWER = """

        def answer(value):
            return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([value]))])
"""

MODELS = [
    python_model(
        "api_only",
        NUMBERS,
        """
        from opentelemetry import trace

        tracer = trace.get_tracer(__name__)

        class TritonPythonModel:
            def execute(self, requests):
                odd = {"score": np.float64(0.5), "big": 2**70, "text": "x" * 9999, "ids": [1, 2]}
                odd |= {"name": np.str_("a"), "cut": "\\ud800", "clearspan.model": "other"}
                with tracer.start_as_current_span("retrieve", attributes=odd):
                    try:
                        with tracer.start_as_current_span("cache"):
                            raise TimeoutError
                    except TimeoutError:
                        return [answer(1)]"""
        + ANSWER,
    ),
    python_model(
        "own_provider",
        NUMBERS,
        """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        tracer = trace.get_tracer(__name__)
        tracer.start_span("before the provider is set").end()

        class TritonPythonModel:
            def initialize(self, args):
                self.provider, self.exporter = TracerProvider(), InMemorySpanExporter()
                self.provider.add_span_processor(export.BatchSpanProcessor(self.exporter))
                trace.set_tracer_provider(self.provider)

            def execute(self, requests):
                tracer.start_span("rank").end()
                assert trace.get_tracer_provider() is self.provider and self.provider.force_flush()
                return [answer(len(self.exporter.get_finished_spans()))]"""
        + ANSWER,
    ),
    python_model(
        "streaming",
        NUMBERS + "model_transaction_policy { decoupled: true }",
        """
        import asyncio
        from opentelemetry import trace

        class TritonPythonModel:
            async def execute(self, requests):
                (request,) = requests
                with trace.get_tracer("t").start_as_current_span(request.request_id()):
                    await asyncio.sleep(0.05)
                    request.get_response_sender().send(answer(1), flags=1)"""
        + ANSWER,
    ),
    python_model(
        "silent",
        NUMBERS,
        """
        import sys

        class TritonPythonModel:
            def execute(self, requests):
                return [answer(sum(name.startswith("opentelemetry") for name in sys.modules))]"""
        + ANSWER,
    ),
]


def spans(server, id):
    return {span["name"]: span for span in server.trace(id)["spans"]}


def test_spans_made_with_the_api_alone_nest_below_execute(server, http_client):
    http_client.infer("api_only", {"IN": ints([1])}, request_id="api")

    found = spans(server, "api")
    execute, retrieve, cache = found["execute"], found["retrieve"], found["cache"]
    assert (retrieve["parent_id"], cache["parent_id"]) == (execute["span_id"], retrieve["span_id"])
    assert execute["start_ns"] <= retrieve["start_ns"] < retrieve["end_ns"] <= execute["end_ns"]
    assert (retrieve["status"], cache["attributes"]["error.type"]) == ("ok", "TimeoutError")
    attributes = retrieve["attributes"]
    assert (attributes["score"], attributes["ids"], attributes["name"]) == (0.5, [1, 2], "a")
    assert len(attributes["text"]) < 1000 and "clearspan.model" not in attributes
    # On a busy machine, any call may last long enough to get a profile.
    events = [event["name"] for event in found["api_only"]["events"]]
    assert [name for name in events if name != "profile"] == ["response"]


def test_a_model_keeps_its_own_provider_and_exporter(server, http_client):
    result = http_client.infer("own_provider", {"IN": ints([1])}, request_id="own")

    assert result.lists() == {"OUT": [1]}
    assert [span["name"] for span in server.trace("own")["spans"]].count("rank") == 1
    assert "Overriding" not in server.log()


def test_each_stream_gets_its_own_span_though_that_ends_after_the_request(server):
    ids = {"first", "second"}
    with Stream(server) as stream:
        for id in ids:
            stream.send("streaming", {"IN": ints([1])}, id=id)
        stream.finish()

    for id in ids:
        assert wait_until(lambda id=id: ids & spans(server, id).keys(), "a span arrives") == {id}


def test_a_model_that_makes_none_does_not_import_opentelemetry(http_client):
    assert http_client.infer("silent", {"IN": ints([1])}).lists() == {"OUT": [0]}


def test_a_disabled_sdk_exports_nothing_but_leaves_the_spans_in_the_trace(tmp_path):
    with Server(tmp_path, MODELS[:2], env={"OTEL_SDK_DISABLED": "true"}) as server:
        for model, name, answer in [("api_only", "retrieve", 1), ("own_provider", "rank", 0)]:
            reply = server.http.post(f"/v2/models/{model}/generate", json={"IN": 1})
            assert reply.json()["OUT"] == answer
            assert spans_named(server, reply.headers["x-span-id"], name)
