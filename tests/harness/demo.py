"""Runs `clearspan demo`, and the commands that it suggests."""

import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from .console import RunningConsole
from .launch import CLEARSPAN, HOST, isolated_environment
from .util import TIMEOUT, wait_until

ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0", "--ui-port=0"]
_LINK = re.compile(r"^  (http://\S+\?token=\S+)\n", re.MULTILINE)


def run(command, directory):
    return subprocess.run(
        command,
        cwd=directory,
        env=isolated_environment(directory),
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
    )


@dataclass
class RunningDemo:
    """`output` is all that the demo printed, up to the console's link."""

    process: subprocess.Popen
    output: str

    @property
    def console(self):
        return RunningConsole(_LINK.search(self.output)[1])

    def debug(self, path, **query):
        port = re.search(r"HTTP (\d+)", self.output)[1]
        token = httpx.URL(self.console.link).params["token"]
        response = httpx.get(
            f"http://{HOST}:{port}/debug/{path}",
            params=query,
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT,
            trust_env=False,
        )
        assert response.status_code == 200, response.text
        return response.json()

    def causes(self, model):
        return self.debug("diagnosis", model=model)["causes"]

    def wait_for_cause(self, model, kind):
        """Wait until the model's largest cause is of this kind, and return that cause."""

        def found():
            return next((cause for cause in self.causes(model)[:1] if cause["kind"] == kind), None)

        return wait_until(found, f"`{model}` is diagnosed `{kind}`")


@contextmanager
def running_demo(directory, *flags, command=(CLEARSPAN,), ports=ANY_PORTS):
    """Run the whole demo in `directory`, from when it prints its link until a Ctrl-C on exit."""
    output = Path(directory, "demo-output")
    with output.open("w") as file:
        process = subprocess.Popen(
            [*command, "demo", *ports, *flags],
            cwd=directory,
            env=isolated_environment(directory),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )

    def has_link():
        assert process.poll() is None, f"the demo exited:\n{output.read_text()}"
        return _LINK.search(output.read_text())

    try:
        wait_until(has_link, "the demo prints its link", 3 * TIMEOUT)
        assert "FAILED" not in output.read_text(), output.read_text()
        yield RunningDemo(process, output.read_text())
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(TIMEOUT)
        finally:
            process.kill()
