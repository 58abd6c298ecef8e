"""Serves one tiny model on one device, from a private server of its own, and judges its answer."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Array, Tensor

from ..readers.base import ReadError
from ..render.outline import finding_of
from ..replay.errors import ModelsFailedError, ReplayError, without_trace
from ..replay.outgoing import OutgoingCall
from ..replay.private_server import PrivateServer, private_server
from ..replay.resend import ReplaySender
from ..testing.arrays import to_arrays, to_tensors
from .libraries import OFFLINE_VARIABLES
from .results import CheckResult
from .tiny_models import TinyModel

_MODEL = "tiny"
_LOG_LINES = 8
_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")  # ONNX Runtime writes these even to a pipe.
_SLOW_HINT = "if the machine is only slow or busy, raise --timeout-secs"
_REPORT_HINT = "install the engine's library again, and report a bug if that does not help"


class _TrialError(Exception):
    """The model gave no answer, or a wrong one. The arguments are the message and the hint."""


def run_trial(model: TinyModel, gpu: int | None, scratch: Path, limit_secs: float) -> CheckResult:
    """Run `model` on that GPU, or on the CPU. Its load and its request each get `limit_secs`."""
    name = f"{model.name} on {'CPU' if gpu is None else f'GPU {gpu}'}"
    folder = Path(tempfile.mkdtemp(dir=scratch))
    repository, log_file = folder / "models", folder / "log"
    _write_model(model, gpu, repository / _MODEL)
    try:
        outputs = _serve_and_infer(model, repository, log_file, limit_secs)
        if difference := model.judge(outputs):
            suspects = "" if gpu is None else "look for Xid and ECC errors in `dmesg`, or "
            raise _TrialError(f"wrong answer: {difference}", suspects + _REPORT_HINT)
    except _TrialError as error:
        message, hint = error.args
        return CheckResult(name, "failed", message, hint, _last_words(log_file))
    return CheckResult(name, "ok", model.success + ("" if gpu is None else model.gpu_caveat))


def _write_model(model: TinyModel, gpu: int | None, directory: Path) -> None:
    place = "kind: KIND_CPU" if gpu is None else f"kind: KIND_GPU gpus: [{gpu}]"
    config = f"{model.config}instance_group {{ count: 1 {place} }}\n"
    (directory / "1").mkdir(parents=True)
    (directory / "config.pbtxt").write_text(config, encoding="utf-8")
    (directory / "1" / model.filename).write_bytes(model.content)


def _serve_and_infer(
    model: TinyModel, repository: Path, log_file: Path, limit_secs: float
) -> dict[str, Array]:
    # Without --require-gpu, a library that fell back to the CPU would pass a GPU's trial.
    flags = ["--require-gpu", "--allow-metrics=false", f"--log-file={log_file}"]
    try:
        with private_server(
            repository, flags, variables=OFFLINE_VARIABLES, start_secs=limit_secs
        ) as server:
            return _infer(server, model, limit_secs)
    except ModelsFailedError as error:
        raise _from_finding(error.findings[0]) from None
    except TimeoutError:
        raise _TrialError(f"it did not load within {limit_secs:g} s", _SLOW_HINT) from None
    except (ReplayError, ReadError, OSError) as error:
        raise _TrialError(str(error), "fix any failure above, or else report a bug") from None


def _infer(server: PrivateServer, model: TinyModel, limit_secs: float) -> dict[str, Array]:
    outputs: list[Tensor] = []
    inputs = to_tensors(model.inputs, {})
    call = OutgoingCall(_MODEL, "", inputs, (), Options(), model.streams, outputs.extend)
    ReplaySender(server.url, lambda: server.grpc_address, "", limit_secs).send([call])
    if call.timed_out:
        raise _TrialError(f"it loaded, but gave {call.error}", _SLOW_HINT)
    if call.error:
        trace = server.reader().trace(call.trace_id)
        for finding in map(finding_of, trace["findings"]):
            if finding.code == trace["code"]:
                raise _from_finding(finding)
        raise _TrialError(without_trace(call.error), _REPORT_HINT)
    return to_arrays(outputs)


def _from_finding(finding: Finding) -> _TrialError:
    return _TrialError(f"{finding.code}: {finding.message}", finding.hint or _REPORT_HINT)


def _last_words(log_file: Path) -> tuple[str, ...]:
    """Return the last lines that the model's library logged or printed."""
    lines: list[str] = []
    with suppress(OSError):
        for line in log_file.read_text(errors="replace").splitlines():
            with suppress(ValueError):
                event = json.loads(line)
                if event.get("event") == "model_output":
                    lines += filter(None, _COLOR_CODE.sub("", event["text"]).splitlines())
    return tuple(lines[-_LOG_LINES:])
