"""Other people's OTLP receivers read our traces: MLflow over HTTP, and otel-tui over gRPC."""

import base64
import os
import pty
import select
import socket
import termios
from contextlib import suppress

import httpx
import pytest

from harness import (
    TIMEOUT,
    Client,
    Server,
    Stream,
    ensemble,
    inp,
    ints,
    needs,
    out,
    probe,
    python_model,
    scale,
    step,
    wait_until,
)
from harness.launch import HOST, free_port
from harness.services import service

ROW = {"IN": ints([[1]])}
BATCHED = "max_batch_size: 4\n"
TENSORS = BATCHED + inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1])
MODELS = [
    probe("batched", BATCHED + "dynamic_batching {}"),
    python_model(
        "tokens",
        BATCHED
        + inp("IN", "STRING", [1])
        + out("OUT", "INT32", [-1])
        + "model_transaction_policy { decoupled: true }",
        """
        import threading

        def send_all(sender):
            for value in (1, -1):
                tensor = pb_utils.Tensor("OUT", np.array([[value]], np.int32))
                sender.send(pb_utils.InferenceResponse([tensor]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        class TritonPythonModel:
            def execute(self, requests):
                for request in requests:
                    threading.Thread(target=send_all, args=[request.get_response_sender()]).start()
        """,
    ),
    scale("picky", 2, BATCHED),
    ensemble(
        "pipeline",
        TENSORS,
        step("batched", {"IN": "IN"}, {"REPORT": "text"}),
        step("tokens", {"IN": "text"}, {"OUT": "token"}),
        step("picky", {"IN": "token"}, {"OUT": "OUT"}),
    ),
]
MLFLOW_ALONE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}


@pytest.fixture
def mlflow(tmp_path):
    port = free_port()
    command = [needs.program("mlflow"), "server", "--host", HOST, "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    with service(tmp_path, command, f"http://{HOST}:{port}/health", env=MLFLOW_ALONE):
        yield f"http://{HOST}:{port}"


def read_back(url, trace_id):
    response = httpx.get(
        f"{url}/api/3.0/mlflow/traces/get?trace_id=tr-{trace_id}", trust_env=False, timeout=TIMEOUT
    )
    return response.is_success and response.json()["trace"].get("spans")


def hex_id(text):
    return base64.b64decode(text).hex()


def test_mlflow_reads_back_an_ensemble(tmp_path, mlflow, gate):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": mlflow,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-mlflow-experiment-id=0",
        "OTEL_EXPORTER_OTLP_TIMEOUT": str(int(1000 * TIMEOUT)),
    }
    with Server(tmp_path, MODELS, env=env) as server, Stream(server) as stream:
        client = Client(server, "grpc")
        held = client.submit("batched", ROW, parameters=gate.parameters)
        gate.wait_for("entered")
        mate = client.submit("batched", ROW, request_id="mate")
        stream.send("pipeline", ROW, id="ours")
        server.wait_queued("batched", 2)
        gate.open()
        held.result(TIMEOUT), mate.result(TIMEOUT)
        assert "negative input" in stream.finish()[-1].error
        ours, mate = server.trace("ours"), server.trace("mate")
        theirs = wait_until(lambda: read_back(mlflow, ours["trace_id"]), "MLflow has the trace")

    assert {
        hex_id(span["span_id"]): (span["name"], hex_id(span.get("parent_span_id", "")) or None)
        for span in theirs
    } == {span["span_id"]: (span["name"], span["parent_id"]) for span in ours["spans"]}
    by_name = {span["name"]: span for span in theirs}
    for name in ("batched", "tokens", "picky"):
        assert by_name[name]["parent_span_id"] == by_name["pipeline"]["span_id"]

    events = [event["name"] for event in by_name["tokens"]["events"]]
    assert events.count("response") == 2
    assert "future" in events

    (link,) = [link for span in theirs for link in span.get("links", ())]
    assert (hex_id(link["trace_id"]), hex_id(link["span_id"])) == (
        mate["trace_id"],
        mate["span_id"],
    )

    failed = [span for span in theirs if span["status"].get("code") == "STATUS_CODE_ERROR"]
    assert {span["name"] for span in failed} >= {"pipeline", "picky"}
    assert by_name["batched"] not in failed
    blamed = next(span for span in failed if span["name"] == "picky")
    assert "negative input" in blamed["status"]["message"]
    assert "finding" in [event["name"] for event in blamed["events"]]


def test_the_collectors_own_receiver_takes_grpc(tmp_path):
    """otel-tui embeds it, and shows what arrives only on a screen."""
    port, (screen, terminal) = free_port(), pty.openpty()
    termios.tcsetwinsize(terminal, (50, 250))
    command = [needs.program("otel-tui"), "--host", HOST, "--grpc", str(port)]
    command += ["--http", str(free_port()), "--disable-internal-metrics"]
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_SERVICE_NAME": "seen_over_grpc",
    }
    shown = bytearray()

    def look():
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return shown

    def is_listening():
        look()
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True

    with (
        open(screen, "rb"),  # noqa: PTH123
        open(terminal, "rb"),  # noqa: PTH123
        service(
            tmp_path,
            command,
            env={"TERM": "xterm"},
            preexec_fn=lambda: os.login_tty(os.dup(terminal)),
        ),
    ):
        wait_until(is_listening, "otel-tui listens")
        with Server(tmp_path, [scale("double", 2)], env=env) as server:
            Client(server, "grpc").infer("double", {"IN": ints([1])})
            wait_until(lambda: b"ModelInfer" in look(), "the request is on the screen")
    assert b"seen_over_grpc" in shown
