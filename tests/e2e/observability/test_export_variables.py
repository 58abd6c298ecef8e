"""OpenTelemetry's variables mean what its specification says."""

from harness import Server, scale, wait_until
from harness.collector import Collector


def serve(directory, collector, **variables):
    return Server(directory, [scale("double", 2)], env=collector.env | variables)


def infer(server):
    return server.http.post("/v2/models/double/generate", json={"IN": 1}).headers["x-trace-id"]


def test_unknown_choices_give_warnings_and_export_goes_on_by_the_defaults(tmp_path):
    unknown = {"OTEL_TRACES_SAMPLER": "made_up", "OTEL_EXPORTER_OTLP_PROTOCOL": "made/up"}
    with Collector() as collector, serve(tmp_path, collector, **unknown) as server:
        assert collector.trace(infer(server))

    assert all(f"{name} is ignored" in server.log() for name in unknown)


def test_a_collector_that_never_answers_is_given_up_after_the_timeout_in_milliseconds(tmp_path):
    with (
        Collector() as collector,
        serve(tmp_path, collector, OTEL_EXPORTER_OTLP_TIMEOUT="500") as server,
    ):
        collector.answering.clear()
        infer(server)
        (finding,) = wait_until(lambda: server.findings("export_failing"), "the export has failed")

    assert "timed out" in finding["message"].lower() or "timeout" in finding["message"].lower()
