"""A gateway in front of the shared server. It uses gRPC as a client, for models and for export."""

from harness import Server, Stream, ints
from harness.collector import Collector
from harness.remotes import remote


def test_a_remote_stream_is_served_and_exported_over_grpc(server, tmp_path):
    with Collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc_url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        with (
            Server(tmp_path, [remote("repeat", [server])], env=env) as gateway,
            Stream(gateway) as stream,
        ):
            stream.send("repeat", {"IN": ints([1, 2])})
            messages = stream.finish()
            spans = collector.trace(messages[0].response.parameters["trace_id"].string_param)

    assert [message.outputs["OUT"] for message in messages] == [[1], [2]]
    assert "repeat" in {span.attributes.get("clearspan.model") for span in spans}
