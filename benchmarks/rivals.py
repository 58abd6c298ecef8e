"""http-small against MLServer and LitServe, each installed into .tools on first use."""

import argparse
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
from loads import HERE, HTTP_SMALL, Workload, in_turns, run, serving, timing_options

from harness.launch import HOST, NO_TELEMETRY, free_port
from harness.services import service

MLSERVER = (
    "mlserver==1.7.1",
    "httptools==0.9.0",
    "uvloop==0.21.0",
    "numpy==2.4.6",
    # These two must have the same version, and pip does not find one by itself.
    "opentelemetry-instrumentation-fastapi==0.65b0",
    "opentelemetry-instrumentation-grpc==0.65b0",
)
LITSERVE = ("litserve==0.2.19", "numpy==2.4.6")
RIVALS = {
    "MLServer, one worker": (MLSERVER, "/v2/models/echo/ready", "1"),
    "MLServer, in process": (MLSERVER, "/v2/models/echo/ready", "0"),
    "LitServe": (LITSERVE, "/health"),
}


class Labelled(Workload):
    """The rivals need the content type."""

    def http_request(self):
        return super().http_request()[0], {"Content-Type": "application/json"}


@contextmanager
def rival(packages, ready_path, *arguments):
    name = packages[0].partition("=")[0]
    python, port = HERE.parent / ".tools" / name / "bin/python", free_port()
    if not python.exists():
        run(sys.executable, "-m", "venv", str(python.parents[1]))
    run(str(python), "-m", "pip", "install", "--quiet", *packages)
    url = f"http://{HOST}:{port}"
    command = [python, HERE / f"peers/on_{name}.py", str(port), *arguments]
    env = NO_TELEMETRY | {"LIGHTNING_DISABLE_VERSION_CHECK": "1"}
    with (
        tempfile.TemporaryDirectory() as home,
        service(Path(home), command, url + ready_path, env=env) as process,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        address = {"http": f"{HOST}:{port}"}
        yield SimpleNamespace(process=process, http=http, address=address, directory=Path(home))


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__))
    work = Labelled(HTTP_SMALL.name, "json", "echo")
    with ExitStack() as stack:
        servers = [stack.enter_context(rival(*how)) for how in RIVALS.values()]
        servers.append(stack.enter_context(serving()))
        results = in_turns([(work, server) for server in servers], arguments)
    for name, result in zip([*RIVALS, "clearspan"], results, strict=True):
        print(f"{name:22}{result.rate:7.0f}/s{result.micros:6.0f} µs{1 / result.rate_ratio:7.1f}")
    return int(any(result.rate_ratio > 1 for result in results))


if __name__ == "__main__":
    sys.exit(main())
