"""A worker process as the gateway sees it, played by a test. (fake_worker.py is the other side.)"""

import asyncio
import itertools
import signal
from collections import deque
from types import SimpleNamespace

import msgspec
import numpy as np

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import frames
from clearspan_engines.protocol.packets import PACKET_LENGTH, pack
from clearspan_engines.protocol.tensors import Tensor

_decode = msgspec.msgpack.Decoder(list[frames.WorkFrame | frames.SideFrame]).decode


def tensors(shape=(1,), **values):
    """Make an INT32 tensor of each number, or of each list, which is then the last dimension."""
    arrays = {name: np.array(value, np.int32, ndmin=1) for name, value in values.items()}
    return [
        Tensor(name, "INT32", (*shape[:-1], array.size), array.tobytes())
        for name, array in arrays.items()
    ]


def numbers(given):
    """Return the first element of each INT32 tensor, by name."""
    return {t.name: int.from_bytes(t.data[:4], "little", signed=True) for t in given or ()}


def tenfold(request):
    """The usual model: OUT is ten times IN."""
    return {"OUT": 10 * numbers(request.inputs)["IN"]}


class FakeProcess:
    """Stands in for `WorkerProcess`. It loads by itself, and does all else when a test says so.

    Frames from the gateway go through the real encoding. Each method that speaks for the worker
    lets the loop run afterwards, so the gateway has reacted by the time that it returns.
    """

    def __init__(self, worker, load_error=None):
        self.pid = 0
        self.exited = asyncio.Event()
        self.memory = SimpleNamespace(begun=(0, 0), trim=lambda: None)
        self.sender = SimpleNamespace(outbound=lambda given: given, take_back=lambda _: None)
        self.lender = SimpleNamespace(**vars(self.sender), forget_returned=lambda: None)
        # These are the Execute frames that are not finished, and all the frames sent aside.
        self.batches = deque()
        self.aside = []
        self._worker = worker
        self._load_error = load_error
        self._loop = asyncio.get_running_loop()
        self._bls_ids = itertools.count(1)

    # The gateway calls these.

    async def start(self, interpreter):
        self.pid = 1

    def send(self, sent):
        for frame in _decode(pack(sent)[PACKET_LENGTH.size :]):
            match frame:
                case frames.Execute():
                    self.batches.append(frame)
                case frames.Load() if self._load_error:
                    self._say_soon(frames.LoadFailed(self._load_error))
                case frames.Load():
                    self._say_soon(frames.Imported(None))
                case frames.Initialize():
                    self._say_soon(frames.Ready(has_readiness_check=False))
                case frames.Stop():
                    self._loop.call_soon(self._exit, 0)
                case _:
                    self.aside.append(frame)

    def send_aside(self, frame):
        self.send([frame])

    def kill(self):
        self._loop.call_soon(self._exit, -signal.SIGKILL)

    # Tests call these.

    def inputs(self):
        """List the value of IN for each request of each unfinished batch."""
        return [[numbers(r.inputs)["IN"] for r in batch.requests] for batch in self.batches]

    def cancelled(self):
        return [frame.call for frame in self.aside if isinstance(frame, frames.Cancel)]

    def pauses(self):
        return [(f.call, f.paused) for f in self.aside if isinstance(f, frames.Pause)]

    def answers(self, id):
        """List the responses to a BLS call: the numbers, or the error's code."""
        responses = [f for f in self.aside if isinstance(f, frames.Response) and f.call == id]
        return [r.error.code if r.error else numbers(r.outputs) for r in responses]

    def begin(self):
        """Begin the oldest batch, unless it has begun, and return its requests."""
        batch = self.batches[0]
        if self.memory.begun[0] != batch.batch:
            self.memory.begun = (batch.batch, self._loop.now_ns)
        return batch.requests

    def finish(self, model=tenfold, *, secs=0.001, reschedule=False):
        """Run the oldest batch for `secs`, and return its requests.

        `model` maps a request to its numbers or to an error. With None, the requests stay open.
        """
        requests = self.begin()
        self._loop.advance(secs)
        (batch, begun_ns), now_ns = self.memory.begun, self._loop.now_ns
        self.batches.popleft()
        responses = [self._response(request, model(request)) for request in requests if model]
        again = [request.call for request in requests if reschedule]
        times = (begun_ns, begun_ns, now_ns, now_ns)
        self.say(frames.Executed(batch, *times, responses, again, has_futures=False))
        return requests

    def respond(self, request, answer=None, *, final=False):
        """Send one response of a decoupled model: numbers, an error, or with None only the end."""
        self.say(self._response(request, answer, final))

    def invoke(self, callers, model, value, *, streaming=False, blocking=True, **options):
        """Call another model (BLS) on behalf of some requests, and return the call's id."""
        id, ids = next(self._bls_ids), tuple(request.call for request in callers)
        request = frames.Request(id, tensors(IN=value), (), frames.Options(**options))
        self.say(frames.Invoke(ids, model, "", request, streaming, blocking, "model.py:7"))
        return id

    def say(self, *said):
        self._worker.on_frames(list(said))
        self._loop.run_ready()

    def crash(self):
        self._exit(-signal.SIGSEGV)
        self._loop.run_ready()

    def crash_beside(self, culprit):
        """Die because `culprit` crashed in the process that the two share."""
        self.exited.set()
        self._worker.on_exit(-signal.SIGSEGV, culprit=culprit._worker)
        self._loop.run_ready()

    def _response(self, request, answer, final=True):
        if isinstance(answer, Finding):
            return frames.Response(request.call, None, answer, final, self._loop.now_ns)
        outputs = None if answer is None else tensors(request.inputs[0].shape, **answer)
        return frames.Response(request.call, outputs, None, final, self._loop.now_ns)

    def _say_soon(self, frame):
        self._loop.call_soon(self._worker.on_frames, [frame])

    def _exit(self, status):
        if not self.exited.is_set():
            self.exited.set()
            self._worker.on_exit(status)
