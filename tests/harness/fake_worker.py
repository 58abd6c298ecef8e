"""A worker's parts in memory, with a fake link and a fake clock, and with no hooks or threads."""

import sys
from types import SimpleNamespace

import numpy as np

from clearspan_engines.protocol import frames
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import to_bytes
from clearspan_engines.worker.context import WorkerContext
from clearspan_engines.worker.state import NamedArray


class FakeLink:
    """Keeps the frames that a worker would send to the gateway."""

    def __init__(self):
        self.frames = []
        self.send = self.post = self.frames.append
        self.copy_out = to_bytes
        self.memory = SimpleNamespace(begun=[0, 0], loan_flags=[0] * 32)

    def flush(self):
        pass


class FakeWorker(WorkerContext):
    """Serves the model `m`, whose output is INT32 `OUT`. Files in `directory` are the model's."""

    def __init__(self, *, decoupled=True, directory="/m", clocks=None, **limits):
        limits = frames.Limits(**limits)
        load = frames.Load("python", "m", "1", directory, "m", "m_0", "CPU", 0, {}, False, limits)
        super().__init__(FakeLink(), load, clocks)
        outputs = {"OUT": TensorSpec("OUT", "INT32", (-1,))}
        self.state.signature = Signature("m", "1", {}, outputs, 0, decoupled)
        self.state.loading = False

    def execute(self, *ids, engine=lambda calls: None):
        """Run a batch of requests with these ids, and return the calls that the engine got."""
        given = []
        requests = [frames.Request(id, [], (), frames.Options()) for id in ids]
        frame = frames.Execute(ids[0], requests)
        self.executor.run(lambda calls: given.extend(calls) or engine(calls), frame)
        return given

    def send(self, call, size=1, *, final=False):
        """Send `size` integers, as a response sender does. With a size of None, send no tensor."""
        outputs = None if size is None else [NamedArray("OUT", np.zeros(size, np.int32))]
        self.responder.send(call, outputs, None, None, final, None)

    def run_deferred(self):
        """Do what the watchdog's thread has been asked to do."""
        while not self.reporter.deferred.empty():
            self.reporter.deferred.get()()

    def sent(self, kind):
        return [frame for frame in self.link.frames if isinstance(frame, kind)]

    def responses(self):
        returned = (each for frame in self.sent(frames.Executed) for each in frame.responses)
        return [*self.sent(frames.Response), *returned]

    def errors(self):
        """Return the code that ended each failed call, by the call's id."""
        return {each.call: each.error.code for each in self.responses() if each.error}

    def reported(self):
        return [frame.finding for frame in self.sent(frames.Reported)]


class FakeClock:
    """Stands in for `monotonic_ns` in every module of the worker."""

    def __init__(self, monkeypatch):
        self.now_ns = 10**12
        for name, module in list(sys.modules.items()):
            if name.startswith("clearspan_engines.worker") and hasattr(module, "monotonic_ns"):
                monkeypatch.setattr(module, "monotonic_ns", lambda: self.now_ns)

    def advance(self, seconds):
        self.now_ns += int(seconds * 1e9)
        return self.now_ns
