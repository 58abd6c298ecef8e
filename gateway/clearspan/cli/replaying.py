"""What `clearspan replay` does. It is apart from the command so that --help stays quick."""

import faulthandler
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.workers import WORKER_CRASHED
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START
from clearspan_engines.protocol.tensors import Tensor

from .. import wording
from ..analysis.documents import finding_document
from ..readers.base import ReadError
from ..readers.server import ServerReader
from ..render.terminal.comparison import render_comparison, render_step
from ..render.terminal.finding import render_finding
from ..replay.capture_source import CaptureSource, read_capture
from ..replay.comparison import compare, compare_outputs
from ..replay.differences import Tolerance, word_difference
from ..replay.errors import ReplayError
from ..replay.lookup import FoundCapture
from ..replay.outgoing import OutgoingCall
from ..replay.resend import ReplaySender
from ..storage.captures import Capture, CapturedCall
from ..tracing.schema import SCHEMA, Document
from ..tracing.spans import tensor_document
from .open_reader import check_api_key
from .output import CommandError, remark, show, show_json

_TRACE_END_WAIT_SECS = 5


@dataclass(frozen=True)
class Replayer:
    """Runs a captured request again, and prints how the two runs compare."""

    original: FoundCapture
    source: CaptureSource  # Its batch mates are read from here.
    server: ServerReader  # The replay is sent here.
    tolerance: Tolerance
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

        check_api_key(api_key)
        return ReplaySender(self.server.url, lambda: grpc_url or find_grpc(), api_key, timeout_secs)

    def resend(self, sender: ReplaySender) -> bool:
        """Send the request to the server again, and say whether it went as before."""
        capture = self.original.capture
        notes: list[str] = []
        batched = [call for call in capture.calls() if call.mates]
        culprit = max(batched, key=lambda call: call.blamed, default=capture.request)
        mates = list(self._batch_mates(culprit, notes))
        responses: list[list[Tensor]] = []
        own = _outgoing(capture, responses.append)
        calls = [(capture.request.start_ns, own)]
        calls += ((mate.request.start_ns, _outgoing(mate, lambda _: None)) for mate in mates)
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
        document = compare(self.original, replay, responses, self.tolerance, notes)
        sizes = [document[side]["batch_size"] for side in ("original", "replay")]
        if mates and sizes[1] < (sizes[0] or 0):
            notes.append("the batch did not form again; with --step, it runs exactly as it was")
        document["batch_mates"] = [mate.span_id for mate in mates]
        if self.as_json:
            show_json(document)
        else:
            show(render_comparison(document, _worded(document), self.server.flags))
        return bool(document["same_outcome"] and document["within_tolerance"])

    def run_step(
        self, name: str | None, repository: Path | None, sender: ReplaySender, *, pdb: bool
    ) -> bool:
        """Run one of the request's models in this process, and say whether it went as before."""
        from ..replay.debugger import exit_process
        from ..replay.run_step import run_step

        own = self.original.call_of(name or self.original.blamed_model())
        directory = repository.absolute() / own.model if repository else Path(own.directory)
        if not directory.is_dir():
            raise CommandError(f"There is no folder {directory}. Give --model-repository.")
        notes = list(_step_notes(own, self.original))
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
        last = result.responses[-1] if result.responses else []
        outputs = [tensor_document((t.name, t.datatype, t.shape, len(t.data))) for t in last]
        failed = any(finding.severity == "error" for finding in result.findings)
        document = {
            "schema": SCHEMA,
            "step": own.model,
            "version": result.version,
            "original_version": own.version,
            "status": "error" if failed else "flagged" if result.findings else "ok",
            "original_status": own.status,
            "original_code": own.error or None,
            "batch_size": 1 + len(mates),
            "responses": len(result.responses),
            "original_responses": own.answers.count,
            "outputs": outputs,
            **compare_outputs(own, result.responses, self.tolerance),
            "findings": [finding_document(f, private=True) for f in result.findings],
        }
        if self.as_json:
            show_json(document)
        else:
            show(render_step(document, _worded(document), result.findings))
        had_failed = own.status in ("error", "cancelled")
        return failed == had_failed and bool(document["within_tolerance"])

    def _batch_mates(self, call: CapturedCall, notes: list[str]) -> Iterator[Capture]:
        """Yield the captures of a call's batch mates, and note any that are left out."""
        if call.mates and not self.with_batch:
            others = wording.counted(len(call.mates), "other request")
            notes.append(f"it shared a batch of `{call.model}` with {others}; add --with-batch")
            return
        for span_id in call.mates:
            if mate := read_capture(self.source, span_id):
                yield mate
            else:
                notes.append(f"its batch mate {span_id} was not captured, and is left out")

    def _ended_trace(self, trace_id: str) -> Document:
        """Wait briefly for a trace to end. A timed-out request ends after its client has left."""
        deadline = time.monotonic() + _TRACE_END_WAIT_SECS
        while (trace := self.server.trace(trace_id))["status"] == "running":
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return trace


def _worded(document: Document) -> list[str]:
    return list(map(word_difference, document["differences"] or ()))


def _step_notes(own: CapturedCall, original: FoundCapture) -> Iterator[str]:
    """Yield the ways in which running this step alone may differ from the original."""
    capture, spans = original.capture, original.trace["spans"] if original.trace else []
    models = [span["attributes"].get("clearspan.model") for span in spans]
    models = models or [*(call.model for call in capture.calls()), *capture.omitted]
    if models.count(own.model) > 1 and not own.blamed:
        yield f"`{own.model}` was called several times, and only the first call is run"
    if own.options.sequence_id and not own.options.flags & SEQUENCE_START:
        yield "it is from the middle of a sequence, and runs with none of that one's state"
    if WORKER_CRASHED.name in (own.error, *(finding["code"] for finding in original.findings)):
        yield "the original's worker died; if the model does that again, this command dies with it"


def _outgoing(capture: Capture, on_response: Callable[[list[Tensor]], None]) -> OutgoingCall:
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
        call.model, call.version, call.inputs, call.outputs, options, streams, on_response
    )
