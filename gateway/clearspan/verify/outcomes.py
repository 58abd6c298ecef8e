"""Sends cases to one server, and keeps what came of each request."""

import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec.structs import replace

from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options
from clearspan_engines.protocol.tensors import Tensor

from ..replay.errors import without_trace
from ..replay.outgoing import OutgoingCall
from ..replay.resend import ReplaySender
from ..replay.traffic import Case
from ..storage.captures import CapturedCall

_SEQUENCE_SALT = secrets.randbits(32)


@dataclass(frozen=True)
class Outcome:
    """What one request got. A stream may have both responses and an error."""

    responses: list[list[Tensor]]
    error: str = ""
    code: str = ""
    latency_ns: int = 0
    trace_id: str = ""
    timed_out: bool = False


def run_cases(
    sender: ReplaySender,
    cases: Sequence[Case],
    *,
    version_of: Callable[[CapturedCall], str] = lambda call: "",
    concurrency: int = 1,
) -> list[list[Outcome]]:
    """Send each case's requests in their order, and `concurrency` cases at a time."""

    def run(case: Case) -> list[Outcome]:
        return [
            _send(sender, request.call, version_of(request.call), options)
            for request, options in zip(case, replay_options(case), strict=True)
        ]

    if concurrency == 1:
        return [run(case) for case in cases]
    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(run, cases))
    finally:
        # After Ctrl-C, nothing should wait for the requests that are still open.
        pool.shutdown(wait=False, cancel_futures=True)


def replay_options(case: Case) -> list[Options]:
    """Return the options with which to send a case's requests.

    A sequence gets a new ID, so that it cannot disturb the original on a live server. The ID is
    the same at each sending, since a model may put it in its outputs. A sequence that was left
    open is ended, because it would hold its slot.
    """
    options = [request.call.options for request in case]
    first = options[0]
    if not (first.sequence_id and first.flags & SEQUENCE_START):
        return options
    origin = f"{case[0].capture.span_id}{first.sequence_id}".encode()
    new_id = type(first.sequence_id)(zlib.crc32(origin, _SEQUENCE_SALT) % (2**31 - 1) + 1)
    options = [replace(each, sequence_id=new_id) for each in options]
    options[-1].flags |= SEQUENCE_END
    return options


def _send(sender: ReplaySender, call: CapturedCall, version: str, options: Options) -> Outcome:
    responses: list[list[Tensor]] = []
    outgoing = OutgoingCall(
        call.model, version, call.inputs, call.outputs, options, call.decoupled, responses.append
    )
    if call.cancelled:  # The stream may be one that never ends by itself.
        outgoing.max_responses = max(1, call.answers.count)
    began = time.perf_counter_ns()
    sender.send([outgoing])
    latency_ns = time.perf_counter_ns() - began
    error = without_trace(outgoing.error)
    return Outcome(
        responses, error, outgoing.code, latency_ns, outgoing.trace_id, outgoing.timed_out
    )
