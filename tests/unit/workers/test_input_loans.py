"""A worker reads a front end's large inputs in place, and the front end gets its blocks back."""

import errno
import os
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan_engines.protocol import input_loans
from clearspan_engines.protocol.input_loans import InputBorrower, InputLender
from clearspan_engines.protocol.shared_memory import (
    MIN_LENT_BYTES,
    SharedMemory,
    create_file,
    locate,
)
from clearspan_engines.protocol.tensors import Tensor

COPIED = b"copied"


def both_sides(**options):
    descriptor = create_file()
    scheduler = SharedMemory(descriptor, is_worker=False, **options)
    other = SharedMemory(descriptor, is_worker=True)
    os.close(descriptor)
    return scheduler, other


class Rig:
    """A sender of blocks, the scheduler and a worker, all in this process."""

    def __init__(self, is_frontend=True):
        self._receiver, self._sender = both_sides(peer_is_frontend=is_frontend)
        ours, theirs = both_sides()
        near, self.far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.copies_taken_back = []
        self.lender = InputLender(near, ours, self._copy, self.copies_taken_back.extend)
        self._borrower = InputBorrower(self.far, theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lender.close()
        self.far.close()

    def received(self, fill, size=MIN_LENT_BYTES):
        """Make a tensor as the scheduler has it when it has arrived in a block."""
        reference, block = self._sender.reserve(size)
        block[:] = fill
        return Tensor("T", "UINT8", (size,), self._receiver.open_block(1, reference.data))

    def send(self, tensor):
        return self.lender.outbound([tensor])[0]

    def open(self, sent):
        return self._borrower.open_block(sent.data.code, sent.data.data)

    def has_blocks_out(self):
        self.lender.forget_returned()
        self._sender._forget_released()
        return bool(self._sender._in_use)

    def end_sender(self):
        self._receiver.close()

    def _copy(self, tensors):
        return [Tensor(each.name, each.datatype, each.shape, COPIED) for each in tensors]


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def test_what_one_borrower_writes_is_seen_by_nobody_else(rig):
    tensor = rig.received(7)
    first, second = rig.open(rig.send(tensor)), rig.open(rig.send(tensor))

    first[0] = 9

    assert (first[0], second[0], tensor.data[0]) == (9, 7, 7)


def test_a_block_is_reused_only_when_the_worker_has_dropped_its_last_view(rig):
    part = rig.open(rig.send(rig.received(7)))[:2]

    rig.received(8)
    assert rig.has_blocks_out() and bytes(part) == b"\7\7"

    del part
    assert not rig.has_blocks_out()


def test_a_worker_that_has_gone_holds_no_block_and_is_lent_none(rig):
    rig.send(rig.received(7))

    rig.lender.close()

    assert rig.send(rig.received(8)).data == COPIED
    assert not rig.has_blocks_out()


def test_a_small_input_and_another_workers_output_are_copied(rig):
    assert rig.send(rig.received(7, MIN_LENT_BYTES - 1)).data == COPIED
    with Rig(is_frontend=False) as between_workers:
        assert between_workers.send(between_workers.received(7)).data == COPIED


def test_a_model_that_keeps_its_inputs_gets_copies_past_the_limit_in_number(rig):
    tensor = rig.received(7)
    kept = [rig.open(rig.send(tensor)) for _ in range(32)]
    assert rig.send(tensor).data == COPIED

    kept.pop()
    assert rig.send(tensor).data != COPIED


def test_a_model_that_keeps_its_inputs_gets_copies_past_the_limit_in_bytes(rig, monkeypatch):
    monkeypatch.setattr(input_loans, "_MAX_LENT_BYTES", 2 * MIN_LENT_BYTES)

    sent = [rig.send(rig.received(7)) for _ in range(3)]

    assert [each.data == COPIED for each in sent] == [False, False, True]


def test_a_copy_that_is_taken_back_goes_to_whoever_made_it(rig):
    sent = rig.lender.outbound([rig.received(7), rig.received(8, MIN_LENT_BYTES // 2)])

    rig.lender.take_back(sent)

    assert rig.copies_taken_back == sent[1:] and not rig.has_blocks_out()


def test_an_input_that_cannot_be_mapped_is_copied_and_returned_at_once(rig, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    sent = rig.send(rig.received(7))
    monkeypatch.setattr(input_loans.mmap, "mmap", refuse)

    view = rig.open(sent)

    assert not rig.has_blocks_out()
    assert bytes(view) == bytes([7]) * MIN_LENT_BYTES and not view.readonly


def test_a_kept_input_holds_only_its_own_pages_of_a_dead_front_end(rig):
    def allocated_blocks():
        return round(512 * os.fstat(locate(kept.data).descriptor).st_blocks / MIN_LENT_BYTES)

    _before, kept, running, _after = (rig.received(fill) for fill in range(1, 5))
    del _before, _after

    rig.end_sender()
    assert allocated_blocks() == 2 and bytes(running.data) == b"\3" * MIN_LENT_BYTES

    del running
    assert allocated_blocks() == 1 and bytes(kept.data) == b"\2" * MIN_LENT_BYTES


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 5000), st.sampled_from(["keep", "drop", "unsent"]))))
def test_kept_inputs_stay_whole_whatever_happens_to_the_others(requests):
    with Rig() as rig:
        kept = {}
        for fill, (extra, fate) in enumerate(requests[:20]):
            sent = rig.send(rig.received(fill, MIN_LENT_BYTES + extra))
            if fate == "unsent":
                rig.lender.take_back([sent])
            elif fate == "keep":
                kept[fill, MIN_LENT_BYTES + extra] = rig.open(sent)
            else:
                rig.open(sent)

        assert all(bytes(view) == bytes([fill]) * size for (fill, size), view in kept.items())
        kept.clear()
        assert not rig.has_blocks_out()
