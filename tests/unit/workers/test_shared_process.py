"""Which instance is blamed when the process of several ends."""

import asyncio
import signal
from types import SimpleNamespace

import pytest

from clearspan.workers.shared_process import SharedProcess

DUMP = "Fatal Python error: Segmentation fault\n\nCurrent thread 0x2 (most recent call first):\n"


class Thread:
    """Stands in for an `InstanceThread` and its worker."""

    def __init__(self, ident, *, is_loading=False, is_busy=False):
        self.worker = self
        self.thread = SimpleNamespace(ident=ident)
        self.load_stage = "warming up" if is_loading else ""
        self.instance = SimpleNamespace(batches=[None] * (is_busy or is_loading))
        self.socket_closed = asyncio.Event()
        self.socket_closed.set()
        self.dump, self.is_blamed = "", None

    def on_dump(self, text):
        self.dump += text

    def on_exit(self, status, culprit=None):
        self.is_blamed = culprit is None

    def close(self):
        pass


def blame(threads, before_exit=lambda _: None, send_descriptors=lambda *_: None):
    """End a process of these threads, and say for each whether it was blamed."""

    async def run():
        shared = SharedProcess()
        shared.process.send_descriptors = send_descriptors
        for thread in threads:
            shared.add(thread, [])
        before_exit(shared)
        shared.on_exit(-signal.SIGSEGV)
        await shared._announcing

    asyncio.run(run())
    return [thread.is_blamed for thread in threads]


@pytest.mark.parametrize("is_busy", [True, False])
def test_an_instance_that_loads_is_suspected_only_if_none_is_running_a_request(is_busy):
    threads = [Thread(1, is_loading=True), Thread(2, is_busy=is_busy)]

    assert blame(threads) == [not is_busy, is_busy]


def test_the_thread_that_crashed_is_blamed_even_if_another_gave_up_on_the_slow_exit():
    threads = [Thread(1, is_busy=True), Thread(2, is_busy=True)]

    def die_slowly(shared):
        shared.on_dump(DUMP)
        shared.kill(threads[0])

    assert blame(threads, die_slowly) == [False, True]


def test_only_the_culprit_gets_the_stacks_of_a_crash():
    """An instance that got only their end would take them for those of a freeze."""
    threads = [Thread(1), Thread(2)]

    def crash(shared):
        shared.on_dump(DUMP[:30])
        threads[0].instance.batches.append(None)
        shared.on_dump(DUMP[30:])

    blame(threads, crash)

    assert [thread.dump for thread in threads] == ["", DUMP]


def test_an_instance_that_joins_a_dead_process_hears_how_it_died():
    def refuse(*_):
        raise BrokenPipeError

    assert blame([Thread(1, is_loading=True)], send_descriptors=refuse) == [True]
