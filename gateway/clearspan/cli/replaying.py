"""What `clearspan replay` does. It is apart from the command so that --help stays quick."""

import faulthandler
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.workers import WORKER_CRASHED
from clearspan_engines.findings.finding import Fault, name_list
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START

from .. import wording
from ..analysis.documents import finding_document
from ..readers.base import Reader, ReadError, refusal
from ..readers.server import ServerReader
from ..render.terminal.comparison import render_comparison
from ..render.terminal.finding import add_finding, render_finding
from ..render.terminal.page import TextPage
from ..replay.comparison import compare, differing_outputs
from ..replay.resend import OutgoingCall, ReplayError, ReplaySender
from ..storage.blocks import StoreError
from ..storage.captures import (
    Answers,
    Capture,
    CapturedCall,
    CaptureStore,
    decode_capture,
    not_captured,
)
from ..tracing.schema import SCHEMA, Document
from ..tracing.spans import tensor_document
from .output import CommandError, remark, show, show_json

_TRACE_END_WAIT_SECS = 5


@dataclass(frozen=True)
class Replayer:
    """Fetches a captured request, runs it again, and prints how the two runs compare."""

    reader: Reader  # The original's trace is read from here.
    state_dir: Path | None
    server: ServerReader  # The replay is sent here.
    with_batch: bool
    as_json: bool

    def sender(self, grpc_url: str | None, api_key: str, timeout_secs: float) -> ReplaySender:
        def find_grpc() -> str:
            try:
                port = self.server.get("ports")["ports"].get("grpc")
            except ReadError as error:
                raise ReplayError(str(error)) from None
            if port is None:
                raise ReplayError("A stream is replayed over gRPC, which this server has off.")
            parts = urlsplit(self.server.url)
            host = parts.netloc.removesuffix(f":{parts.port}")
            return f"{parts.scheme}://{host}:{port}"

        if not (api_key.isascii() and api_key.isprintable()):
            raise CommandError("The API key holds characters that a header cannot carry.")
        return ReplaySender(self.server.url, lambda: grpc_url or find_grpc(), api_key, timeout_secs)

    def resend(self, id: str, sender: ReplaySender) -> None:
        """Send the request to the server again, with its batch mates if they were asked for."""
        original, capture = self._original(id)
        notes: list[str] = []
        batched = [call for call in capture.calls() if call.mates]
        culprit = max(batched, key=lambda call: call.blamed, default=capture.request)
        mates = list(self._batch_mates(culprit, notes))
        after = Answers()
        own = _outgoing(capture, after)
        calls = [(capture.request.start_ns, own)]
        calls += ((mate.request.start_ns, _outgoing(mate, Answers())) for mate in mates)
        served = {(m["model"], m["version"]) for m in self.server.get("running")["models"]}
        for _, call in calls:
            if (call.model, call.version) not in served:
                call.version = ""
        if not own.version:
            notes.append(
                f"version {capture.request.version} is not served, so the latest was asked"
            )
        sender.send([call for _, call in sorted(calls, key=lambda pair: pair[0])])
        if capture.request.options.sequence_id:
            notes.append("it ran as a whole sequence of its own, with none of the old one's state")
        replay = self._ended_trace(own.trace_id)
        document = compare(original, capture.request.answers, replay, after, notes)
        sizes = [document[side]["batch_size"] for side in ("original", "replay")]
        if mates and sizes[1] < sizes[0]:
            notes.append("the batch did not form again; with --step, it runs exactly as it was")
        document["batch_mates"] = [mate.span_id for mate in mates]
        if self.as_json:
            show_json(document)
        else:
            show(render_comparison(document, self.server.flags))

    def run_step(
        self, id: str, name: str | None, repository: Path | None, sender: ReplaySender, *, pdb: bool
    ) -> None:
        """Run one of the request's models in this process, print the result, and exit."""
        from ..replay.debugger import exit_process
        from ..replay.run_step import run_step

        original, capture = self._original(id)
        calls = {call.model: call for call in reversed(capture.calls())}
        blamed = original["findings"][0]["context"].get("model") if original["findings"] else None
        own = calls.get(name or blamed or capture.request.model)
        if own is None:
            problem = f"This request made no call to `{name}`" if name else "Give --step NAME"
            raise CommandError(f"{problem}. Its models are {name_list(reversed(calls))}.")
        directory = repository.absolute() / own.model if repository else Path(own.directory)
        if not directory.is_dir():
            raise CommandError(f"There is no folder {directory}. Give --model-repository.")
        notes = list(_step_notes(own, original))
        mates = [
            call
            for mate in self._batch_mates(own, notes)
            for call in mate.calls()
            if call.batch == own.batch
        ]
        for note in notes:
            remark(f"note: {note}")
        faulthandler.enable()
        try:
            result = run_step(directory, own, mates, sender, pdb=pdb)
        except Fault as fault:
            remark(f"error: `{own.model}` does not load in this process ({sys.executable}).")
            show(render_finding(fault.finding))
            exit_process(1)
        outputs = [
            tensor_document((t.name, t.datatype, t.shape, len(t.data))) for t in result.last_outputs
        ]
        differing = differing_outputs(own.answers, result.answers)
        if self.as_json:
            show_json(
                {
                    "schema": SCHEMA,
                    "step": own.model,
                    "batch_size": 1 + len(mates),
                    "responses": result.answers.count,
                    "outputs": outputs,
                    "differing_outputs": differing,
                    "findings": [finding_document(f, private=True) for f in result.findings],
                }
            )
        else:
            summary = f"`{own.model}` sent {wording.counted(result.answers.count, 'response')}"
            if outputs:
                likeness = "unlike" if differing else "identical to"
                summary += f", {likeness} the original's: {wording.tensors(outputs)}"
            page = TextPage()
            page.heading(summary)
            for finding in result.findings:
                add_finding(page, finding)
            show(page)
        exit_process(0)

    def _original(self, id: str) -> tuple[Document, Capture]:
        trace = self.reader.trace(id)
        if trace["status"] == "running":
            raise CommandError("That request is still running. It is captured when it ends.")
        return trace, self._capture(trace["span_id"])

    def _capture(self, span_id: str) -> Capture:
        try:
            if self.state_dir is None:
                return decode_capture(self.server.get_bytes(f"captures/{span_id}"))
            if data := CaptureStore(self.state_dir).read(span_id):
                return decode_capture(data)
        except StoreError as error:
            raise refusal(str(error), "", "") from None
        finding = not_captured(span_id)
        raise refusal(finding.message, finding.hint, finding.code)

    def _batch_mates(self, call: CapturedCall, notes: list[str]) -> Iterator[Capture]:
        """Yield the captures of a call's batch mates, and note any that are left out."""
        if call.mates and not self.with_batch:
            others = wording.counted(len(call.mates), "other request")
            notes.append(f"it shared a batch of `{call.model}` with {others}; add --with-batch")
            return
        for span_id in call.mates:
            try:
                yield self._capture(span_id)
            except ReadError as error:
                if error.code != "unknown_trace":
                    raise
                notes.append(f"its batch mate {span_id} was not captured, and is left out")

    def _ended_trace(self, trace_id: str) -> Document:
        """Wait briefly for a trace to end. A timed-out request ends after its client has left."""
        deadline = time.monotonic() + _TRACE_END_WAIT_SECS
        while (trace := self.server.trace(trace_id))["status"] == "running":
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return trace


def _step_notes(own: CapturedCall, original: Document) -> Iterator[str]:
    """Yield the ways in which running this step alone may differ from the original."""
    models = [span["attributes"].get("clearspan.model") for span in original["spans"]]
    if models.count(own.model) > 1 and not own.blamed:
        yield f"`{own.model}` was called several times, and only the first call was captured"
    if own.options.sequence_id and not own.options.flags & SEQUENCE_START:
        yield "it is from the middle of a sequence, and runs with none of that one's state"
    if WORKER_CRASHED.name in original["codes"]:
        yield "the original's worker died; if the model does that again, this command dies with it"


def _outgoing(capture: Capture, answers: Answers) -> OutgoingCall:
    call, options = capture.request, capture.request.options
    # Under its old ID, the request would disturb a sequence that is still going.
    if options.sequence_id:
        new_id = secrets.randbelow(2**31 - 1) + 1
        options = replace(
            options,
            sequence_id=type(options.sequence_id)(new_id),
            # A sequence that is left open would keep a slot from clients.
            flags=SEQUENCE_START | SEQUENCE_END,
        )
    streams = capture.streaming and call.decoupled
    return OutgoingCall(
        call.model, call.version, call.inputs, call.outputs, options, streams, answers.add
    )
