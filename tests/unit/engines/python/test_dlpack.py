"""A `pb_utils.Tensor` can be exported through DLPack, wherever its memory is."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from clearspan_engines.python.pb_utils import Tensor
from clearspan_engines.python.pb_utils._capsules import Capsule


@pytest.fixture
def torch(monkeypatch):
    """Stands in for a CUDA build of PyTorch, which exports only from the current GPU."""
    cuda = SimpleNamespace(current=0)

    @contextmanager
    def device(index):
        previous, cuda.current = cuda.current, index
        yield
        cuda.current = previous

    class OnSecondGpu:
        device, dtype = 1, "float32"

        def detach(self):
            return self

        def numpy(self, force):
            return np.float32([1, 2])

        def __dlpack_device__(self):
            return 2, self.device

        def __dlpack__(self, **options):
            if cuda.current != self.device:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return options

    cuda.device = device
    module = SimpleNamespace(Tensor=OnSecondGpu, cuda=cuda, bfloat16="bfloat16")
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_a_tensor_is_exported_from_a_gpu_that_is_not_the_current_one(torch):
    tensor = Tensor.from_dlpack("y", torch.Tensor())

    for each in (tensor, Tensor.from_dlpack("again", tensor)):
        assert each.to_dlpack() == {"stream": None}
        assert each.__dlpack__(stream=7, max_version=(1, 0)) == {"stream": 7, "max_version": (1, 0)}
        assert each.__dlpack_device__() == (2, 1)
    assert torch.cuda.current == 0


def test_a_read_only_array_is_exported():
    tensor = Tensor("y", np.frombuffer(b"\x01\x02", np.uint8))

    assert np.from_dlpack(Capsule(tensor.to_dlpack())).tolist() == [1, 2]
    assert np.from_dlpack(tensor).tolist() == [1, 2]
