"""Decides what a test must send, and to which model, to reproduce a captured request.

A Python model is tested in the test's own process, with captured responses in place of the models
that it calls. Where that would not be faithful, its repository is served instead.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from clearspan_engines.findings.catalogue import AREAS
from clearspan_engines.findings.catalogue.requests import UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import name_list
from clearspan_engines.protocol.frames import SEQUENCE_START

from .. import wording
from ..readers.base import Reader, ReadError
from ..repository import layout
from ..repository.model_source import ModelSource, ReadOptions
from ..repository.reader import read_model
from ..storage.captures import Capture, CapturedCall
from .callees import named_callees
from .capture_source import CaptureSource, read_capture
from .errors import ReplayError
from .lookup import FoundCapture
from .npz import array_or_none
from .traffic import CapturedRequest, fetch_traffic, requests_of, with_predecessors

# In the test's own process, these faults would end pytest, never end, or not happen.
_NEEDS_SERVER_CODES = {
    "worker_crashed",
    "worker_hung",
    "out_of_memory",
    "cuda_context_lost",
    "stall",
    "bls_deadlock",
    "bls_too_deep",
}
# One request on a quiet machine does not bring these about.
_TRAFFIC_CODES = {
    *(code.name for code in AREAS["Wasted time"]),
    "request_cancelled",
    "overloaded",
    "queue_full",
    "queue_timeout",
    "server_stopping",
    "sequence_expired",
    "reader_too_slow",
    "constant_output",
    "memory_growth",
}
_REFUSAL_CODES = {
    "input_missing",
    "input_mismatch",
    "unknown_tensor",
    "sequence_not_started",
}
# These warnings come at a load or once a minute, so a request that looks healthy may have them.
_STANDING_CODES = {
    *(code.name for code in AREAS["ONNX and PyTorch models"]),
    "labels_mismatch",
    "option_ignored",
}
_MAX_SEARCHED_CAPTURES = 2000


@dataclass
class Reproduction:
    """What a test sends, and where. `own` is the call in question."""

    capture: Capture
    own: CapturedCall
    repository: Path
    fault: str  # This says what went wrong, and is empty for a healthy call.
    version: int | None = None  # This is None for the one that a client gets by default.
    earlier: list[CapturedCall] = field(default_factory=list)  # These begin its sequence.
    batch: list[CapturedCall] = field(default_factory=list)  # This includes `own`, or is empty.
    stand_ins: dict[str, list[CapturedCall]] = field(default_factory=dict)
    served: list[str] = field(default_factory=list)  # With none, the model runs in the test.
    allowed: list[str] = field(default_factory=list)  # These codes must not fail the test.
    notes: list[str] = field(default_factory=list)

    @property
    def is_stateful(self) -> bool:
        return bool(self.own.options.sequence_id)

    @property
    def compares_outputs(self) -> bool:
        return not self.fault and self.own.responses is not None


def plan_reproduction(
    found: FoundCapture,
    reader: Reader,
    source: CaptureSource,
    step: str | None,
    repository: Path | None,
) -> Reproduction:
    """Plan a test of `step`, or of the model at fault. Raises ReplayError or ReadError."""
    capture = found.capture
    own = found.call_of(step) if step else _call_at_fault(found)
    for tensor in own.inputs:
        if array_or_none(tensor) is None:
            raise ReplayError(
                f"The data of input `{tensor.name}` does not fit its shape and datatype, so no "
                "array can hold it. The fault is in the client; `clearspan replay` resends it."
            )
    repository = repository or Path(own.directory).parent
    if not layout.is_folder(repository / own.model):
        raise ReplayError(f"There is no folder {repository / own.model}. Give --model-repository.")
    model = read_model(repository / own.model, ReadOptions(capture.config_name))
    plan = Reproduction(capture, own, repository, _fault(found, own))
    plan.notes += _caveats(plan, found)
    _choose_version(plan, model)
    earlier = _earlier_in_sequence(plan, source)
    mates = [] if plan.is_stateful or own.decoupled else _batch_mates(plan, source)
    requests = [*earlier, CapturedRequest(own, capture), *mates]
    codes = {own.error, *(finding["code"] for finding in found.findings)}
    stand_ins = _stand_ins(requests)
    if stand_ins is None or codes & _NEEDS_SERVER_CODES or not _runs_in_process(model, stand_ins):
        called = [call.model for each in requests for call in each.capture.calls_below(each.call)]
        plan.served = _with_callees([own.model, *called], plan)
    else:
        plan.stand_ins = stand_ins
    plan.earlier = [request.call for request in earlier]
    # A server may not form the same batch, which is worth trying only to bring a fault about.
    if mates and (plan.fault or not plan.served):
        plan.batch = sorted((request.call for request in requests), key=lambda c: c.start_ns)
    if (absent := len(own.mates) - len(plan.batch[1:])) > 0:
        plan.notes.append(f"it runs without {wording.counted(absent, 'batch mate')}")
    allowed = _standing_warnings(reader, plan.served or [own.model])
    allowed |= {*capture.muted, *_earlier_warnings(reader, earlier)}
    plan.allowed = sorted(allowed - codes if plan.fault else allowed)
    return plan


def _call_at_fault(found: FoundCapture) -> CapturedCall:
    """Choose the blamed step, unless the fault lies between steps and only the whole shows it."""
    if found.capture.outcome != "ok":
        with suppress(ReplayError):
            call = found.call_of(found.blamed_model())
            if call.blamed and call.batch and call.error != UNARY_CALL_TO_STREAM.name:
                return call
    return found.capture.request


def _fault(found: FoundCapture, own: CapturedCall) -> str:
    capture = found.capture
    if capture.outcome == "ok" or not (own.blamed or own is capture.request):
        return ""
    findings = [each for each in found.findings if each["severity"] != "info"]
    if findings and not own.error and all(each["code"] in _TRAFFIC_CODES for each in findings):
        return ""
    about_it = [each for each in findings if each["context"].get("model") == own.model]
    for finding in (*about_it, *findings):
        return f"{finding['severity']}[{finding['code']}]: {finding['message']}"
    return f"error[{own.error}]" if own.error else "a finding, whose trace has aged out"


def _caveats(plan: Reproduction, found: FoundCapture) -> Iterator[str]:
    own = plan.own
    if not plan.fault:
        warnings = {each["code"] for each in found.findings if each["severity"] == "warning"}
        if codes := sorted(warnings & _TRAFFIC_CODES):
            yield f"it does not check for {name_list(codes)}, which one request cannot bring about"
        if reason := own.why_no_outputs():
            yield f"it checks only that no finding comes, because {reason}"
    elif own.error in _TRAFFIC_CODES:
        yield "that depends on the load or on the client, so the test may pass at once"
    elif own.error == UNARY_CALL_TO_STREAM.name:
        yield "if the model is meant to stream, the fault is its caller's"
    elif own.error in _REFUSAL_CODES and not plan.capture.calls_below(own):
        yield "it was refused before the model ran, so the fault may be its caller's"


def _standing_warnings(reader: Reader, models: list[str]) -> set[str]:
    try:
        findings = reader.get("findings")["findings"]
    except ReadError:  # A state folder may have no traces.
        return set()
    about_them = (each for each in findings if each["context"].get("model") in models)
    return {each["code"] for each in about_them if each["severity"] == "warning"} & _STANDING_CODES


def _earlier_warnings(reader: Reader, earlier: list[CapturedRequest]) -> Iterator[str]:
    """Yield the warnings of the requests that only lead up to the one in question."""
    for request in earlier:
        if request.capture.outcome != "ok":
            with suppress(ReadError):  # The trace may have aged out.
                findings = reader.trace(request.capture.span_id)["findings"]
                yield from (each["code"] for each in findings if each["severity"] == "warning")


def _choose_version(plan: Reproduction, model: ModelSource) -> None:
    """Follow the latest version, where a fix may land, unless an older one is served beside it."""
    captured = int(plan.own.version) if plan.own.version.isdecimal() else None
    if captured in model.versions[:-1]:
        plan.version = captured
    elif model.versions and captured != model.versions[-1]:
        plan.notes.append(f"version {captured} served it, and the test runs {model.versions[-1]}")


def _earlier_in_sequence(plan: Reproduction, source: CaptureSource) -> list[CapturedRequest]:
    """Return the requests before this one, back to the start of its sequence or to a gap."""
    own, place = plan.own, plan.own.sequence
    if not own.options.sequence_id or own.options.flags & SEQUENCE_START:
        return []
    earlier: list[CapturedRequest] = []
    if place is None:  # An older capture can be placed only among all the others.
        with suppress(ReplayError):
            for case in fetch_traffic(source, own.model, _MAX_SEARCHED_CAPTURES).cases:
                if own in (calls := [request.call for request in case]):
                    earlier = list(reversed(case[: calls.index(own)]))
    else:
        requests = requests_of(with_predecessors(source, [plan.capture], own.model), own.model)
        by_position = {
            other.position: request
            for request in requests
            if (other := request.call.sequence) and other.key == place.key
        }
        while request := by_position.get(place.position - len(earlier) - 1):
            earlier.append(request)
    if len(earlier) < (place.position if place else 1):
        plan.notes.append(
            "the start of its sequence was not captured, so the model's state may differ; "
            "--capture all keeps whole sequences"
        )
    # A request that failed, or was refused, would end the test before the one in question.
    sent = [request for request in reversed(earlier) if request.call.status in ("ok", "flagged")]
    if failed := len(earlier) - len(sent):
        left_out = wording.counted(failed, "failed request")
        plan.notes.append(f"it leaves out {left_out} of its sequence, so the state may differ")
    return sent


def _batch_mates(plan: Reproduction, source: CaptureSource) -> list[CapturedRequest]:
    own = plan.own
    others = (read_capture(source, span_id) for span_id in own.mates)
    return [
        request
        for request in requests_of([plan.capture, *filter(None, others)], own.model)
        if own.batch and request.call.batch == own.batch and request.call is not own
    ]


def _stand_ins(requests: list[CapturedRequest]) -> dict[str, list[CapturedCall]] | None:
    """Gather the calls that the model made, or return None if they cannot all be played back."""
    calls: dict[tuple[str, int], CapturedCall] = {}
    sent = {request.capture.span_id for request in requests}
    for request in requests:
        model, capture = request.call.model, request.capture
        below = capture.calls_below(request.call)
        is_repeated = sum(call.model == model for call in capture.calls()) > 1
        if below and (is_repeated or model in capture.omitted or not capture.is_complete):
            return None
        if below and not sent.issuperset(request.call.mates):
            return None  # A response may have rows for the mates that are left out.
        for call in (call for call in below if call.callers[-1:] == (model,)):
            if call.model in capture.omitted or (call.kept_in and call.kept_in not in sent):
                return None
            if not call.kept_in:
                calls[call.model, call.start_ns] = call
    by_model: dict[str, list[CapturedCall]] = {}
    for call in sorted(calls.values(), key=lambda call: call.start_ns):
        # A call that failed may have been made wrongly, and only the real model can tell.
        if call.blamed or not call.responses:
            return None
        by_model.setdefault(call.model, []).append(call)
    return by_model


def _runs_in_process(model: ModelSource, stand_ins: Iterable[str]) -> bool:
    # Once it is fixed, a model may get as far as a call that the capture does not have.
    has_all_callees = set(named_callees(model)) <= {model.name, *stand_ins}
    has_own_interpreter = "EXECUTION_ENV_PATH" in model.config.parameters
    has_named_config = layout.exists(model.directory / f"configs/{model.options.config_name}.pbtxt")
    is_plain = not (has_own_interpreter or has_named_config)
    return model.engine == "python" and has_all_callees and is_plain


def _with_callees(names: list[str], plan: Reproduction) -> list[str]:
    """List these models, and those that they may call, as far as the repository has them."""
    found: list[str] = []
    missing: list[str] = []
    for name in names:  # The list grows as callees are found.
        if name in found or name in missing:
            continue
        if layout.is_folder(plan.repository / name):
            found.append(name)
            options = ReadOptions(plan.capture.config_name)
            names += named_callees(read_model(plan.repository / name, options))
        else:
            missing.append(name)
    if missing:
        plan.notes.append(f"{plan.repository} lacks {name_list(missing)}, which the test needs")
    return found
