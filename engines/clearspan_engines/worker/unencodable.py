"""What the worker sends in place of a frame that cannot be encoded.

Whoever waits for that frame gets an error, and the frames beside it are sent as they are.
"""

from time import monotonic_ns

from msgspec.structs import replace

from ..protocol import frames
from ..protocol.packets import explain_unencodable
from .bls import BlsClient
from .link import Link
from .reporter import Reporter
from .responder import Responder
from .state import WorkerState


def substitutes(
    link: Link,
    state: WorkerState,
    reporter: Reporter,
    responder: Responder,
    bls: BlsClient,
    frame: frames.Frame,
    error: Exception,
) -> list[frames.Frame]:
    """Return the frames to send in place of one that failed to encode.

    This runs under the link's lock, so whatever takes another lock is left to the watchdog.
    """
    finding = explain_unencodable(frame, error, reporter.load)
    match frame:
        case frames.Executed() if frame.responses:
            # Sent one by one, the responses that can be encoded still arrive.
            begun = frames.Begun(frame.batch, frame.begun_ns, frame.called_ns)
            return [begun, *frame.responses, replace(frame, responses=[])]
        case frames.Response():
            link.memory.take_back(frame.outputs or ())
            if call := state.calls.get(frame.call):  # The model is in the middle of a stream.
                reporter.soon(lambda: responder.fail(call, finding))
            return [frames.Response(frame.call, None, finding, True, monotonic_ns())]
        case frames.Invoke():
            link.memory.take_back(frame.request.inputs)
            refusal = frames.Response(frame.request.call, None, finding)
            reporter.soon(lambda: bls.deliver(refusal))
            return []
        case frames.Ask() if frame.id:
            reporter.soon(lambda: bls.answer(frames.Answer(frame.id, error=finding.message)))
            return []
        case frames.Answer():
            return [frames.Answer(frame.id, error=finding.message)]
        case frames.Imported() | frames.Ready() | frames.LoadFailed():
            return [frames.LoadFailed(finding)]
        case frames.Unfit():
            return [frames.Unfit(finding)]
        case _:
            return [frames.Reported(getattr(frame, "calls", ()), finding)]
