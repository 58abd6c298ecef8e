"""Runs a function of arrays as a model, in a worker in memory whose values are watched."""

import itertools

from clearspan_engines.protocol import frames
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.tensors import Tensor, datatype_of, to_bytes
from clearspan_engines.worker.state import NamedArray

from .fake_worker import FakeWorker


class SampledWorker(FakeWorker):
    """Its signature is made from the first call. Under a `FakeClock`, every call is sampled."""

    def __init__(self, *, max_batch_size=0, **limits):
        super().__init__(decoupled=False, **limits)
        self._max_batch_size, self._ids = max_batch_size, itertools.count(1)

    def call(self, inputs, outputs):
        """Run a request with these inputs, to which the model gives these outputs."""
        if (id := next(self._ids)) == 1:
            specs = _specs(inputs), _specs(outputs)
            self.state.signature = Signature("m", "1", *specs, self._max_batch_size)
        tensors = [
            Tensor(
                name, datatype := datatype_of(array.dtype), array.shape, to_bytes(array, datatype)
            )
            for name, array in inputs.items()
        ]
        requests = [frames.Request(id, tensors, (), frames.Options())]
        answer = list(map(NamedArray, outputs, outputs.values()))
        self.values.take_inputs(requests)
        self.executor.run(
            lambda calls: self.responder.answer(calls[0], answer), frames.Execute(id, requests)
        )

    def warnings(self):
        assert self.reported() == []
        return [warning for each in self.responses() for warning in each.warnings or ()]

    def ranges(self):
        assert self.reported() == []
        return [each for frame in self.sent(frames.Measured) for each in frame.ranges]


def _specs(arrays):
    return {
        name: TensorSpec(name, datatype_of(array.dtype), (-1,) * array.ndim)
        for name, array in arrays.items()
    }
