"""`clearspan verify` with a running server as one side: the real Triton, or one with only JSON."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from e2e.verify.shelf import PIPELINE, blamed, counting, function, running_total, verify
from harness import Client, Server, Stream, ints
from harness.needs import triton_command

FLAGS = ["--capture", "all"]
MODELS = [*PIPELINE, function("router", "call('square', x) + 1"), counting(), running_total()]


@pytest.fixture(scope="module", autouse=True)
def traffic(server):
    with Client(server, "http") as client:
        for n in range(6):
            for model in ("pipeline", "router"):
                client.infer(model, {"IN": np.arange(n + 1, dtype=np.float32)})
            flags = {"sequence_start": n % 3 == 0, "sequence_end": n % 3 == 2}
            client.infer("total", {"IN": ints([n])}, sequence_id=1, **flags)
    with Stream(server) as stream:
        for n in range(6):
            stream.send("count", {"IN": ints([n])}, empty_final=True)
            stream.read_to_final()


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    models = [*MODELS, function("halve", "x / 2 + (x > 20)")]
    command, flags = triton_command(), ["--exit-timeout-secs", "1"]
    with Server(tmp_path_factory.mktemp("triton"), models, flags, command=command) as triton:
        yield triton


@pytest.mark.parametrize(
    ("model", "scheme"),
    [("router", "http"), ("router", "grpc"), ("total", "http"), ("count", "grpc")],
)
def test_triton_gives_the_same_answers(server, triton, model, scheme):
    report = verify(server, model, f"{scheme}://{triton.address[scheme]}", status=0)

    assert (report["compared"], report["different"], report["candidate"]["errors"]) == (6, 0, 0)


def test_a_step_that_differs_on_triton_is_named(server, triton):
    report = verify(server, "pipeline", triton.address["http"], status=1)

    assert report["different"] == 1 and blamed(report) == ("halve", "OUT")
    assert report["candidate"]["server"].startswith("triton 2.")


def test_triton_may_be_the_baseline(server, triton):
    baseline = f"--baseline=http://{triton.address['http']}"

    assert blamed(verify(server, "pipeline", server.repository, baseline, status=1))[0] == "halve"


def test_a_stream_needs_a_grpc_address(server, triton):
    assert "grpc://HOST:PORT" in verify(server, "count", triton.address["http"], status=2)


def test_a_server_with_a_key_gets_only_the_one_that_is_given(server, tmp_path):
    with Server(tmp_path, MODELS[1:2], ["--api-key=secret"]) as locked:
        arguments = "verify", "--model=square", f"--candidate={locked.address['http']}"
        # The variable has the live server's key, which another server must not get.
        refused = server.cli(*arguments, env={"CLEARSPAN_API_KEY": "secret"})

        assert refused.returncode == 2 and refused.stderr.endswith("its key with --api-key.\n")
        assert server.cli(*arguments, "--api-key=secret").returncode == 0


class JsonOnly(BaseHTTPRequestHandler):
    """Serves `router` alone, with none of Triton's extensions, and fails on four elements."""

    def do_GET(self):
        self.server.authorizations.append(self.headers["Authorization"])
        known = {
            "/v2": {"name": "plain", "extensions": []},
            "/v2/models/router": {"name": "router"},
        }
        self.answer(200 if self.path in known else 404, known.get(self.path, {"error": "unknown"}))

    def do_POST(self):
        self.server.authorizations.append(self.headers["Authorization"])
        (tensor,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        if self.path != "/v2/models/router/infer" or tensor["shape"] == [4]:
            return self.answer(500, {"detail": "\x1b[2Jbroken"})
        data = [value * value + 1 for value in tensor["data"]]
        return self.answer(200, {"outputs": [tensor | {"name": "OUT", "data": data}]})

    def answer(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


def test_a_server_with_only_json_and_none_of_the_steps(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), JsonOnly) as plain:
        plain.authorizations = []
        threading.Thread(target=plain.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{plain.server_port}"
        try:
            report = verify(server, "router", url, f"--token={server.token}", status=1)
        finally:
            plain.shutdown()

    assert (report["compared"], report["different"]) == (6, 1)
    assert blamed(report) == ("router", None)
    assert set(plain.authorizations) == {None}
