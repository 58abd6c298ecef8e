"""Runs one Python model in this process, on captured inputs.

The real worker runs on the main thread, so the model sees what it sees in a server. Another
thread loads the model, sends it one batch, and gathers what comes back.
"""

import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from clearspan_engines.findings.catalogue.configs import GPU_MISSING
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import frames, queries
from clearspan_engines.protocol.tensors import Tensor

from ..repository.gpus import find_gpus
from ..repository.model_source import ModelSource, ReadOptions, raise_first_error
from ..repository.reader import read_model
from ..storage.captures import CapturedCall
from ..text import printable
from .debugger import debug_execute
from .errors import ReplayError
from .in_process import BatchAnswer, InProcessGateway
from .in_process_calls import Emit
from .outgoing import OutgoingCall
from .resend import ReplaySender


@dataclass
class StepResult:
    """The responses and findings of the replayed call. Those of its batch mates are dropped."""

    findings: list[Finding]
    responses: list[list[Tensor]]
    version: str  # This is the model version that the replay ran.


def run_step(
    directory: Path,
    own: CapturedCall,
    mates: Sequence[CapturedCall],
    sender: ReplaySender,
    *,
    pdb: bool,
) -> StepResult:
    """Run `own` in a batch with `mates`. Raise Fault if the model does not load.

    The model's calls to other models go to a running server, through `sender`.
    """
    source = read_model(directory, ReadOptions(gpus=find_gpus()))
    raise_first_error(source.findings)
    for finding in source.findings:
        # On the CPU, the answer may differ from the one that the server gave on a GPU.
        if finding.code == GPU_MISSING.name:
            print(printable(f"warning: {finding.message}"), file=sys.stderr, flush=True)
    if source.engine != "python":
        kind = "an ensemble" if source.engine == "ensemble" else "not a Python model"
        raise ReplayError(f"`{source.name}` is {kind}, so it cannot run in this process.")
    version = int(own.version) if int(own.version) in source.versions else source.versions[-1]
    unattached: list[Finding] = []
    gateway = InProcessGateway(source, version, _LiveServer(sender), _print_log, unattached.append)
    outcome: Future[StepResult] = Future()

    def replay() -> None:
        try:
            gateway.load()
            answers = _run_batch(gateway, sorted([own, *mates], key=lambda call: call.start_ns))
            outcome.set_result(_result(own, answers, unattached, version))
        except Exception as error:
            outcome.set_exception(error)
        gateway.stop()

    def start_debugging() -> None:
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # pdb needs them for its prompt.
        debug_execute(_model_class(source, version))

    if pdb:
        gateway.runtime.before_execute = start_debugging
    threading.Thread(target=replay, daemon=True).start()
    try:
        gateway.runtime.run(captures_output=True)
        return outcome.result()
    finally:
        gateway.close()


def _run_batch(
    gateway: InProcessGateway, calls: list[CapturedCall]
) -> list[tuple[CapturedCall, BatchAnswer]]:
    requests = [frames.Request(0, call.inputs, call.outputs, call.options) for call in calls]
    if controls := gateway.controls:
        for request in requests:
            added = controls.tensors(request.options.sequence_id, request.options.flags, ready=True)
            request.inputs = [*request.inputs, *added, *controls.initial_state.values()]
    return list(zip(calls, gateway.run_batch(requests), strict=True))


def _result(
    own: CapturedCall,
    answers: list[tuple[CapturedCall, BatchAnswer]],
    unattached: list[Finding],
    version: int,
) -> StepResult:
    answer = next(answer for call, answer in answers if call is own)
    answer.ended.wait()
    responses = [response.outputs for response in answer.responses if response.outputs]
    return StepResult([*answer.findings, *unattached], responses, str(version))


def _print_log(frame: frames.Logged) -> None:
    print("\n".join(map(printable, frame.text.splitlines())), file=sys.__stderr__, flush=True)


def _model_class(source: ModelSource, version: int) -> object:
    file = str(source.model_file(version))
    modules = (m for m in list(sys.modules.values()) if vars(m).get("__file__") == file)
    return next(modules).TritonPythonModel


@dataclass
class _LiveServer:
    """Sends the model's calls to a running server. Its other models all count as ready."""

    sender: ReplaySender

    def check(self, frame: frames.Invoke) -> None:
        pass

    def call(self, frame: frames.Invoke, emit: Emit) -> None:
        request = frame.request
        outgoing = OutgoingCall(
            frame.model,
            frame.version,
            request.inputs,
            request.outputs,
            request.options,
            frame.streaming,
            emit,
        )
        try:
            self.sender.send([outgoing])
        except ReplayError as error:
            outgoing.error = f"the call to `{frame.model}` needs a running server. {error}"
        if outgoing.error:
            raise Fault(MODEL_ERROR(outgoing.error, "see the server's trace"))

    def ask(self, query: queries.RepositoryQuery) -> bool:
        if not isinstance(query, queries.IsModelReady):
            raise ValueError("a replayed step cannot load or unload models")
        return True
