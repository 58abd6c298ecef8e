"""Stacks are copied from threads and tasks without keeping any of their objects alive."""

import asyncio
import gc
import sys
import threading
import weakref
from contextlib import contextmanager

import pytest

from clearspan_engines.worker.snapshots import snapshot_task, snapshot_threads

SNAPSHOTS = 2000


class Local:
    """Stands for a model's array, whose lifetime a weak reference shows."""


class Garbage:
    """Makes each garbage collection run bytecode, during which the GIL may change hands."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        for _ in range(200):
            pass


@contextmanager
def repeating(snapshot):
    """Take snapshots on another thread, with the GIL and the collector as restless as can be."""

    def run():
        for _ in range(SNAPSHOTS):
            Garbage()
            snapshot()

    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    thread = threading.Thread(target=run)
    sys.setswitchinterval(1e-6)
    gc.set_threshold(20)
    thread.start()
    try:
        yield thread
    finally:
        thread.join()
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


def names(stack):
    return [frame.code.co_name for frame in stack]


def test_a_threads_stack_is_outermost_first_and_an_ended_thread_has_none():
    me = threading.get_ident()

    def inner():
        return snapshot_threads([me, 1]), sys._getframe().f_lineno

    stacks, line = inner()
    index = names(stacks[me]).index("inner")

    assert stacks[me][index].line == line
    assert stacks[me][index - 1].code is sys._getframe().f_code
    assert stacks[1] == []


def test_a_tasks_awaits_are_followed_through_an_async_generator():
    async def tokens():
        yield await asyncio.sleep(60)

    async def consume():
        async for _ in tokens():
            pass

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.sleep(0)
        return snapshot_task(weakref.ref(task)), snapshot_task(asyncio.current_task)

    suspended, running = asyncio.run(main())

    assert suspended.is_suspended and names(suspended.stack) == ["consume", "tokens", "sleep"]
    assert running.is_running and names(running.stack) == ["main"]
    assert snapshot_task(lambda: None) == snapshot_task(None) == ([], False, False)


def test_a_functions_locals_die_when_it_returns():
    def helper():
        local = Local()
        sum(range(200))
        return weakref.ref(local)

    me, faults = threading.get_ident(), 0
    with repeating(lambda: snapshot_threads([me])) as thread:
        while thread.is_alive():
            faults += helper()() is not None or not gc.isenabled()

    assert faults == 0


def test_a_coroutines_locals_and_what_it_awaited_die_when_it_returns():
    async def helper():
        future, local = asyncio.Future(), Local()
        future.get_loop().call_soon(future.set_result, Local())
        return weakref.ref(local), weakref.ref(await future)

    async def main():
        task, faults = weakref.ref(asyncio.current_task()), 0
        with repeating(lambda: snapshot_task(task)) as thread:
            while thread.is_alive():
                local, result = await helper()
                faults += local() is not None
                await asyncio.sleep(0)  # The loop holds the future until the task next yields.
                faults += result() is not None
        return faults

    assert asyncio.run(main()) == 0


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(AttributeError, match="get_coro"):
            snapshot_task(Local)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
