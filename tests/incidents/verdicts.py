"""Runs one incident, and judges it."""

import fnmatch
import shutil
import tempfile
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .evidence import finding_evidence, peer_evidence, unnamed
from .sending import Call, send
from .serving import Server, Table, UnscorableError, serve

ROOT = Path(__file__).parent
POLL_SECS = 8.0  # for an explanation to appear
QUIET_SECS = 4.0  # for a false alarm to appear


@dataclass
class Verdict:
    """The outcome of one incident; it passes when `problems` is empty."""

    problems: list[str]
    evidence: list[str] = field(default_factory=list)


def read_incidents(root: Path = ROOT, only: str = "*") -> dict[Path, Table]:
    """Return the incidents whose folders match a glob, by folder."""
    return {
        path.parent: tomllib.loads(path.read_text(encoding="utf-8"))
        for path in sorted(root.glob("*/incident.toml"))
        if fnmatch.fnmatch(path.parent.name, only)
    }


def same(call: Call, actual: NDArray[Any], expected: Any) -> bool:
    """Compare an output with its expected value: shape and every element."""
    want = call.inputs[expected["same_as"]] if isinstance(expected, dict) else np.array(expected)
    if want.size == 0:
        return actual.size == 0
    if actual.dtype == object:
        items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in actual.flat]
        actual = np.array(items).reshape(actual.shape)
    return bool(actual.tolist() == want.tolist())


def wrong_reply(call: Call) -> str | None:
    """Say how a reply differs from the request's `outputs` or `error`, if it does."""
    if "error" in call.spec:
        if len(call.errors) == 1 and call.spec["error"] in call.errors[0] and not call.responses:
            return None
        got = call.errors or call.responses
        return f"wanted the one error {call.spec['error']!r}, got {got}"
    if call.errors:
        return f"error: {call.errors[0]}"
    expected = call.spec["outputs"]
    if len(call.responses) != len(expected):
        return f"wanted {len(expected)} responses, got {len(call.responses)}"
    for index, (reply, want) in enumerate(zip(call.responses, expected, strict=True)):
        if reply.keys() != want.keys() or not all(same(call, reply[k], want[k]) for k in want):
            return f"response {index}: wanted {want}, got {reply}"
    return None


def judge(incident: Table, server: Server, *, peer: bool) -> Verdict:
    """Send an incident's requests and weigh what the server said."""
    calls = [call for spec in incident["request"] for call in send(server, spec)]
    errors = [error for call in calls for error in call.errors]
    problems = ["hang"] if any(call.hung for call in calls) else []
    explained = incident["expect"] == "explained"
    end = time.monotonic() + (POLL_SECS if explained else QUIET_SECS)
    while True:
        reported = peer_evidence(server) if peer else finding_evidence(server)
        # The random directory name must not supply a fact by accident.
        evidence = [
            text.replace(server.process.directory.name, "tmp")
            for text in dict.fromkeys(errors + reported)
        ]
        missing = unnamed(incident, evidence) if explained else []
        if (explained and not missing) or time.monotonic() > end:
            break
        time.sleep(0.25)
    if missing:
        problems.append("not named: " + ", ".join(fact[0] for fact in missing))
    if not explained:
        problems += [text for call in calls if not call.hung and (text := wrong_reply(call))][:1]
        if reported and not any("error" in spec for spec in incident["request"]):
            problems.append(f"noise: {reported[0]}")
    return Verdict(problems, evidence)


def run(folder: Path, incident: Table, *, peer: bool) -> Verdict:
    """Score one incident on a fresh server and a fresh copy of its models."""
    with tempfile.TemporaryDirectory(prefix="incident-", ignore_cleanup_errors=True) as workdir:
        shutil.copytree(folder / "models", Path(workdir, "models"))
        try:
            with serve(Path(workdir)) as server:
                return judge(incident, server, peer=peer)
        except UnscorableError as error:
            return Verdict([str(error)])
