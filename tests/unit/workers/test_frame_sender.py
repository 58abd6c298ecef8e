"""Frames reach a worker in order, and never before the tensors that they refer to."""

import asyncio
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.workers import frame_sender as sender
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.packets import Unpacker
from clearspan_engines.protocol.shared_memory import MIN_BLOCK_BYTES, SharedMemory, create_file
from clearspan_engines.protocol.tensors import Tensor


class Worker:
    """Stands in for a transport, and reads each tensor at the moment when its frame arrives."""

    def __init__(self, memory):
        self._unpacker = Unpacker(Response, memory.open_block)
        self.received = []

    def is_closing(self):
        return False

    def write(self, packet):
        for frame in self._unpacker.feed(packet):
            self.received += [bytes(tensor.data) for tensor in frame.outputs]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6 * MIN_BLOCK_BYTES), st.booleans()), max_size=6))
def test_whatever_is_sent_arrives_whole_whatever_is_taken_back(messages):
    descriptor = create_file()
    ours = sender.FrameSender(SharedMemory(descriptor, is_worker=False))
    worker, sent = Worker(SharedMemory(descriptor, is_worker=True)), []
    os.close(descriptor)

    async def send_all():
        for number, (size, is_wanted) in enumerate(messages):
            data = bytes([number]) * size
            tensors = ours.outbound([Tensor("T", "UINT8", (size,), data)])
            if is_wanted:
                ours.send(worker, [Response(number, tensors)])
                sent.append(data)
            else:
                ours.take_back(tensors)
        for _ in range(100):
            await asyncio.sleep(0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sender, "_SLICE_BYTES", 2 * MIN_BLOCK_BYTES)
        asyncio.run(send_all())

    assert worker.received == sent
