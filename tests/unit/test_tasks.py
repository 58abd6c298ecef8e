"""An exception that nothing awaits is reported at once, wherever in the gateway it was raised."""

import asyncio
import threading

import pytest

from clearspan import tasks
from clearspan.server.exceptions import uncaught_exceptions_reported
from harness import TIMEOUT


def fail():
    raise KeyError("a bug")


async def fail_later():
    fail()


def fail_in_a_guarded_block():
    with tasks.reporting_exceptions():
        fail()


WAYS = {
    "task": lambda: tasks.start_task(fail_later()),
    "owned_task": lambda: tasks.Tasks().spawn(fail_later()),
    "callback": lambda: asyncio.get_running_loop().call_soon(fail),
    "thread": lambda: threading.Thread(target=fail).start(),
    "finalizer": lambda: type("Finalized", (), {"__del__": lambda _: fail()})() and None,
    "block": fail_in_a_guarded_block,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_reported_even_while_something_still_refers_to_the_work(way):
    async def first_report():
        reported = asyncio.get_running_loop().create_future()
        with uncaught_exceptions_reported(reported.set_result, print):
            _held = WAYS[way]()
            return await asyncio.wait_for(reported, TIMEOUT)

    assert isinstance(asyncio.run(first_report()), KeyError)


def test_a_loop_that_raises_is_reported_and_run_again(monkeypatch):
    monkeypatch.setattr(tasks, "_RERUN_SECS", 0)
    steps, reports = [fail, fail, list], []

    async def work():
        steps.pop(0)()

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: reports.append(context))
        await tasks.rerun_on_error(work)

    asyncio.run(main())

    assert (steps, len(reports)) == ([], 2)
