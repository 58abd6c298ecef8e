"""Runs one Python model in this process, on captured inputs.

The real worker runs on the main thread, so the model sees what it sees in a server. Another
thread plays the gateway: it loads the model, sends one batch, and gathers what comes back.
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import frames, queries, shared_memory
from clearspan_engines.protocol.packets import Unpacker, pack
from clearspan_engines.protocol.tensors import Tensor
from clearspan_engines.worker.link import Link
from clearspan_engines.worker.main import WorkerRuntime

from ..metrics.custom import CustomMetrics
from ..repository.config.json_form import config_to_json
from ..repository.gpus import Gpus, find_gpus
from ..repository.loading.engines import load_frame, placements, sequence_controls
from ..repository.model_source import ModelSource, ReadOptions, raise_first_error, signature_of
from ..repository.reader import complete, read_model
from ..storage.captures import Answers, CapturedCall
from ..text import printable
from .debugger import debug_execute
from .resend import OutgoingCall, ReplayError, ReplaySender

F = TypeVar("F", bound=frames.Frame)
_NEVER_SECS = 10**7  # A pause in the debugger is not a stall.


@dataclass
class StepResult:
    """The responses and findings of the replayed call. Those of its batch mates are dropped."""

    answers: Answers = field(default_factory=Answers)
    last_outputs: list[Tensor] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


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
    source = read_model(directory, ReadOptions(gpus=Gpus(find_gpus().visible)))
    raise_first_error(source.findings)
    if source.engine != "python":
        kind = "an ensemble" if source.engine == "ensemble" else "not a Python model"
        raise ReplayError(f"`{source.name}` is {kind}, so it cannot run in this process.")
    (work, their_work), (side, their_side) = socket.socketpair(), socket.socketpair()
    memory_fd = shared_memory.create_file()
    link = Link(their_work.detach(), their_side.detach(), memory_fd)
    gateway = _StandInGateway(work, side, memory_fd, sender)
    version = int(own.version) if int(own.version) in source.versions else source.versions[-1]
    limits = frames.Limits(stall_secs=_NEVER_SECS)
    load = load_frame(source, version, limits, next(placements(source.config)))
    outcome: Future[StepResult] = Future()

    def play_gateway() -> None:
        try:
            outcome.set_result(gateway.run(source, load, own, mates))
        except Exception as error:
            outcome.set_exception(error)
        work.sendall(pack([frames.Stop()]))
        gateway.drain()

    def work_frames() -> Iterator[frames.WorkFrame]:
        for frame in link.work_frames():
            if pdb and isinstance(frame, frames.Execute):
                # pdb needs them for its prompt.
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
                debug_execute(_model_class(source, version))
            yield frame

    threading.Thread(target=play_gateway, daemon=True).start()
    try:
        WorkerRuntime(link, load, os.open(os.devnull, os.O_WRONLY)).serve(work_frames())
    finally:
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return outcome.result()


def _model_class(source: ModelSource, version: int) -> object:
    file = str(source.model_file(version))
    modules = (m for m in list(sys.modules.values()) if vars(m).get("__file__") == file)
    return next(modules).TritonPythonModel


class _StandInGateway:
    """Plays the gateway's side of the protocol, for one load and one batch."""

    def __init__(
        self, work: socket.socket, side: socket.socket, memory: int, sender: ReplaySender
    ) -> None:
        self._work, self._side, self._sender = work, side, sender
        self._memory = shared_memory.SharedMemory(memory, is_worker=False)
        self._metrics = CustomMetrics()
        self._frames = self._read()

    def run(
        self,
        source: ModelSource,
        load: frames.Load,
        own: CapturedCall,
        mates: Sequence[CapturedCall],
    ) -> StepResult:
        imported = self._load_reply(frames.Imported)
        if imported.config is not None:
            source = complete(source, imported.config)
            raise_first_error(source.findings)
        signature = signature_of(source, int(load.version))
        self._work.sendall(pack([frames.Initialize(config_to_json(source.config), signature)]))
        self._load_reply(frames.Ready)

        calls = sorted([own, *mates], key=lambda call: call.start_ns)
        requests = [
            frames.Request(id, call.inputs, call.outputs, call.options)
            for id, call in enumerate(calls, 1)
        ]
        if source.config.HasField("sequence_batching"):
            controls = sequence_controls(source, signature)
            for request in requests:
                id, flags = request.options.sequence_id, request.options.flags
                added = controls.tensors(id, flags, ready=True)
                request.inputs = [*request.inputs, *added, *controls.initial_state.values()]
        self._work.sendall(pack([frames.Execute(1, requests)]))
        return self._gather(next(id for id, call in enumerate(calls, 1) if call is own))

    def drain(self) -> None:
        """Read until the worker exits, so that a model that still prints never blocks."""
        for _ in self._frames:
            pass

    def _load_reply(self, kind: type[F]) -> F:
        for frame in self._frames:
            if isinstance(frame, frames.LoadFailed):
                raise Fault(frame.finding)
            if isinstance(frame, kind):
                return frame
        raise ReplayError("The model closed its worker's socket.")

    def _gather(self, own_id: int) -> StepResult:
        result, executed, answered = StepResult(), False, False
        for frame in self._frames:
            responses = [frame] if isinstance(frame, frames.Response) else []
            if isinstance(frame, frames.Reported):
                result.findings.append(frame.finding)
            elif isinstance(frame, frames.Executed):
                # One iteration of a request that asks for more is all that was captured.
                responses, executed = frame.responses, True
                answered |= own_id in frame.rescheduled
            for response in (each for each in responses if each.call == own_id):
                result.findings += filter(None, (response.error, *(response.warnings or ())))
                answered |= response.final
                if response.outputs:
                    result.answers.add(response.outputs)
                    result.last_outputs = response.outputs
            if executed and answered:
                break
        return result

    def _read(self) -> Iterator[frames.WorkerFrame]:
        """Yield the worker's frames, except logs, BLS calls and queries, which are handled here."""
        unpacker = Unpacker(frames.WorkerFrame, self._memory.open_block)
        while data := self._side.recv(1 << 16):
            for frame in unpacker.feed(data):
                if isinstance(frame, frames.Logged):
                    lines = "\n".join(map(printable, frame.text.splitlines()))
                    print(lines, file=sys.__stderr__, flush=True)
                elif isinstance(frame, frames.Invoke):
                    self._call(frame)
                elif isinstance(frame, frames.Ask):
                    self._answer(frame)
                else:
                    yield frame

    def _call(self, frame: frames.Invoke) -> None:
        request = frame.request

        def respond(outputs: list[Tensor] | None, error: Finding | None = None) -> None:
            final = outputs is None or not frame.streaming
            self._side.sendall(pack([frames.Response(request.call, outputs, error, final)]))

        got: list[list[Tensor]] = []
        outgoing = OutgoingCall(
            frame.model,
            frame.version,
            request.inputs,
            request.outputs,
            request.options,
            frame.streaming,
            respond if frame.streaming else got.append,
        )
        try:
            self._sender.send([outgoing])
        except ReplayError as error:
            outgoing.error = f"the call to `{frame.model}` needs a running server. {error}"
        failure = MODEL_ERROR(outgoing.error, "see the server's trace") if outgoing.error else None
        respond(got[0] if got else None, failure)

    def _answer(self, ask: frames.Ask) -> None:
        answer = frames.Answer(ask.id)
        try:
            if isinstance(ask.query, queries.MetricQuery):
                answer.value = self._metrics.handle(self, ask.query)
            elif isinstance(ask.query, queries.LoadModel | queries.UnloadModel):
                raise ValueError("a replayed step cannot load or unload models")
            else:  # Other models count as ready, and there is no trace context.
                answer.value = isinstance(ask.query, queries.IsModelReady)
        except ValueError as error:
            answer.error = str(error)
        if ask.id:
            self._side.sendall(pack([answer]))
