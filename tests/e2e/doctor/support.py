"""Runs `clearspan doctor` on ports of its own, and stands in for broken libraries."""

import json
import subprocess

from harness.launch import HOST, free_port, isolated_environment
from harness.server import CLEARSPAN

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_SERVICES = ("http", "grpc", "metrics", "ui")
_LIMIT_SECS = 1800


def command(*flags):
    ports = [f"--{service}-port={free_port()}" for service in _SERVICES]
    return [CLEARSPAN, "doctor", f"--address={HOST}", *ports, *flags]


def doctor(directory, *flags, env=NO_GPU):
    return subprocess.run(
        command(*flags),
        env=isolated_environment(directory) | env,
        capture_output=True,
        text=True,
        timeout=_LIMIT_SECS,
    )


def checks_of(directory, *flags, env=NO_GPU):
    """The checks by name. This also checks that the exit status agrees with them."""
    done = doctor(directory, "--json", *flags, env=env)
    assert done.stderr == ""
    document = json.loads(done.stdout)
    has_failed = any(check["status"] == "failed" for check in document["checks"])
    assert (document["schema"], document["ok"], done.returncode) == (1, not has_failed, has_failed)
    assert all(c["hint"] for c in document["checks"] if c["status"] in ("failed", "warning"))
    return {check["name"]: check for check in document["checks"]}


def statuses(checks, section):
    return {name: check["status"] for name, check in checks.items() if check["section"] == section}


def with_modules(directory, **sources):
    """The environment in which these modules hide the installed ones."""
    folder = directory / "modules"
    folder.mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": str(folder)}
