"""What a shutdown does to requests that cannot simply finish."""

import grpc
import pytest

from harness import TIMEOUT, Client, Server, Stream, ints, probe, rejected, wait_until

MODELS = [probe("probe")]
INPUTS = {"IN": ints([1])}


def test_an_open_stream_gets_its_answers_and_is_then_told_to_go_elsewhere(tmp_path, gate):
    with Server(tmp_path, MODELS) as server, Stream(server) as stream:
        stream.send("probe", INPUTS, gate.parameters)
        gate.wait_for("entered")
        server.process.terminate()
        wait_until(lambda: '"stopping"' in server.log(), "the server drains")
        gate.open()
        assert "REPORT" in stream.read().outputs
        with pytest.raises(grpc.RpcError, match="is stopping") as caught:
            stream.read()
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_that_outlasts_the_timeout_gets_an_error(tmp_path, gate, protocol):
    with (
        Server(tmp_path, MODELS, ["--exit-timeout-secs=1"]) as server,
        Client(server, protocol) as client,
    ):
        held = client.submit("probe", INPUTS, parameters=gate.parameters)
        gate.wait_for("entered")
        server.process.terminate()
        with rejected(503, "UNAVAILABLE", naming="the server stopped before"):
            held.result(TIMEOUT)
        assert server.process.wait(TIMEOUT) == 0
