"""The server under test, and the ways to look at it."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import httpx
import psutil
from tritonclient.grpc import service_pb2_grpc

from .launch import CLEARSPAN, HOST, ServerProcess
from .util import TIMEOUT, wait_until

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
]
SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)", re.MULTILINE)
LABEL = re.compile(r'(\w+)="([^"]*)"')


def is_frontend(process):
    """Whether a psutil.Process is one of those that --frontends starts."""
    with suppress(psutil.NoSuchProcess):
        return "clearspan.server.frontend_processes.main" in process.cmdline()
    return False


class Server(ServerProcess):
    """Runs SERVER_CMD in `directory`, on a repository made of `models`, or on none if None.

    As a context manager, it is ready on entry and gone on exit.
    """

    def __init__(self, directory, models, flags=(), **options):
        self.repository = Path(directory) / "repository"
        self.repository.mkdir(parents=True, exist_ok=True)
        for model in models or ():
            model.write(self.repository)
        super().__init__(directory, None if models is None else self.repository, flags, **options)
        self.http = httpx.Client(
            base_url=f"http://{self.address['http']}", timeout=TIMEOUT, trust_env=False
        )
        self._channel = grpc.insecure_channel(self.address["grpc"], options=CHANNEL_OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def wait_started(self, health="ready"):
        def started():
            assert self.process.poll() is None, f"the server exited:\n{self.log()[-4000:]}"
            try:
                for address in self.address.values():
                    socket.create_connection((HOST, int(address.split(":")[1])), TIMEOUT).close()
                return self.http.get(f"/v2/health/{health}").status_code == 200
            except (OSError, httpx.TransportError):
                return False

        wait_until(started, f"the server is {health}", timeout=3 * TIMEOUT)

    def __enter__(self):
        try:
            self.wait_started()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.terminate()
        self.reap(TIMEOUT)

    def terminate(self):
        self.http.close()
        self._channel.close()
        super().terminate()

    @property
    def token(self):
        return (self.directory / "config/clearspan/debug-token").read_text().strip()

    def debug(self, path, **query):
        """A document of the debug API, as a caller with the token gets it."""
        headers = {"Authorization": f"Bearer {self.token}"}
        response = self.http.get(f"/debug/{path}", params=query, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    def trace(self, id):
        return self.debug(f"traces/{id}")

    def findings(self, code=None, model=None):
        return [
            finding
            for finding in self.debug("findings")["findings"]
            if code in (None, finding["code"]) and model in (None, finding["context"].get("model"))
        ]

    def log_events(self):
        return [json.loads(line) for line in self.log().splitlines()]

    def cli(self, *arguments, env=None, **options):
        """Run a `clearspan` reader against this server."""
        return subprocess.run(
            [CLEARSPAN, *arguments, "--url", f"http://{self.address['http']}"],
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            **options,
        )

    def model_ready(self, model, version=None):
        path = f"/v2/models/{model}" + (f"/versions/{version}" if version else "")
        return self.http.get(f"{path}/ready").status_code == 200

    def statistics(self, model):
        (entry,) = self.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
        return entry

    def scrape(self):
        return self.http.get(f"http://{self.address['metrics']}/metrics")

    def metric(self, name, /, **labels):
        """The sum of the samples that carry these labels, or None if there are none."""
        values = [
            float(value)
            for sample, text, value in SAMPLE.findall(self.scrape().text)
            if sample == name and labels.items() <= dict(LABEL.findall(text)).items()
        ]
        return sum(values) if values else None

    def wait_queued(self, model, count):
        """Wait until `count` requests are waiting for the model."""

        def pending():
            return self.metric("nv_inference_pending_request_count", model=model)

        wait_until(lambda: pending() == count, f"{count} requests are queued for {model}")
