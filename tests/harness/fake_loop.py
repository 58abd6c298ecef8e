"""An event loop with a fake clock, which runs only when a test tells it to."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque


class _Callback:
    def __init__(self, function, arguments, context):
        self._work = (context or contextvars.copy_context(), function, arguments)

    def cancel(self):
        self._work = None

    def run(self):
        work, self._work = self._work, None
        if work:
            context, function, arguments = work
            context.run(function, *arguments)


class FakeLoop(asyncio.AbstractEventLoop):
    """Runs callbacks, tasks and timers, with no sockets or threads.

    Inside `with`, it is the running loop, so a plain test function can call code that needs one.
    An exception in a callback goes straight to the test. Those that the code under test reports to
    the loop's exception handler are collected in `reported`.
    """

    def __init__(self):
        self.now_ns = 1000 * 10**9
        self.reported = []
        self._ready = deque()
        self._timers = []
        self._serials = itertools.count()

    def __enter__(self):
        asyncio._set_running_loop(self)
        return self

    def __exit__(self, *_):
        asyncio._set_running_loop(None)

    def run_ready(self):
        """Run until nothing is left to do at the present time."""
        for _ in range(100_000):
            while self._timers and self._timers[0][0] <= self.now_ns:
                self._ready.append(heapq.heappop(self._timers)[2])
            if not self._ready:
                return
            self._ready.popleft().run()
        raise AssertionError("the loop never comes to rest")

    def advance(self, secs):
        """Move the clock on, and run each timer at the time when it is due."""
        end_ns = self.now_ns + round(secs * 1e9)
        self.run_ready()
        while self._timers and self._timers[0][0] <= end_ns:
            self.now_ns = self._timers[0][0]
            self.run_ready()
        self.now_ns = end_ns

    def run_until_complete(self, future):
        task, limit_ns = asyncio.ensure_future(future, loop=self), self.now_ns + 600 * 10**9
        self.run_ready()
        while not task.done():
            assert self._timers and self.now_ns < limit_ns, "the task would wait for ever"
            self.advance((self._timers[0][0] - self.now_ns) / 1e9)
        return task.result()

    def time(self):
        return self.now_ns / 1e9

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Callback(callback, args, context))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        handle = _Callback(callback, args, context)
        due_ns = self.now_ns + round(delay * 1e9)
        heapq.heappush(self._timers, (due_ns, next(self._serials), handle))
        return handle

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args, context=context)

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        self.call_soon(lambda: future.done() or future.set_result(func(*args)))
        return future

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        return asyncio.Task(coro, loop=self, **options)

    def call_exception_handler(self, context):
        self.reported.append(context.get("exception") or context["message"])

    def get_debug(self):
        return False
