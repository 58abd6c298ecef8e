"""Makes findings about this worker's model, and sends findings, events and logs to the gateway."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic_ns, sleep
from typing import Any, NoReturn

from ..findings.bugs import bug_finding
from ..findings.finding import Code, Finding, clip
from ..protocol.events import LOAD_STAGE, Event, LogLevel
from ..protocol.frames import Load, Logged, Noted, Reported, Unfit
from .device_faults import as_lost_context, as_out_of_memory, is_out_of_memory, library_text
from .file_hints import file_hint
from .import_hints import import_hint
from .link import Link
from .places import Places, root_cause, summarize
from .state import WorkerCall, WorkerState, active_batch, current_batch

_MAX_LOG_CHARS = 64 << 10
_MAX_SEARCHED_CHARS = 1500


class Reporter:
    """Tells the gateway what happens in this worker. Any thread may use it.

    `soon(function)` has the watchdog's thread call a function. Use it where taking a lock could
    deadlock, as in a finalizer, which may run at any point of any thread.
    """

    def __init__(self, link: Link, load: Load, state: WorkerState) -> None:
        self._link = link
        self._state = state
        self._pid = os.getpid()
        self.load = load
        self.model = load.model
        self.limits = load.limits
        self.places = Places(load.directory, load.label)
        self.deferred: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.soon = self.deferred.put
        # An engine replaces this if its usual messages name files that the user never wrote.
        self.reword: Callable[[Finding], Finding] = lambda finding: finding
        # An embedded worker replaces this, to keep the exception for a post-mortem debugger.
        self.on_blame: Callable[[Finding, BaseException], None] = lambda *_: None

    def finding(self, code: Code, message: str, hint: str, **context: Any) -> Finding:
        """Make a finding that names this model and its version."""
        finding = code(message, hint, model=self.model, version=self.load.version, **context)
        return self.reword(finding)

    def explain(
        self, code: Code, error: BaseException, lead: str, hint: str, **context: Any
    ) -> Finding:
        """Make a finding for an exception. Its message is `lead`, followed by the exception.

        `hint` is used unless the kind of exception has a better one.
        """
        summary, batch = summarize(error), current_batch.get()
        hint = self.hint_for(error) or hint
        if batch and batch.none_reason and "NoneType" in summary:
            summary += f"; {batch.none_reason}"
            hint = "test for that case before using the value"
        finding = self.finding(code, f"{lead} {summary}", hint, **context)
        return self.blame(finding, error, batch.calls.copy() if batch else ())

    def hint_for(self, error: BaseException) -> str | None:
        """Return the hint for an exception about a missing module, library or file."""
        root = root_cause(error)
        # A model's exception can fail in any method, and its own failure must still be reported.
        with suppress(Exception):
            text, is_loading = str(root)[:_MAX_SEARCHED_CHARS], self._state.loading
            hint = import_hint(root, text, self.load, is_loading=is_loading)
            if hint is None and self.load.engine == "python":
                return file_hint(root, text, self.load, is_loading=is_loading)
            return hint
        return None

    def blame(self, finding: Finding, error: BaseException, calls: Sequence[WorkerCall]) -> Finding:
        """Point a finding at the exception that hit `calls`, and look for a fault of the device.

        Exhausted memory gets a code of its own. If the CUDA context is lost, this never returns.
        """
        finding = self.places.blame(finding, error)
        self.on_blame(finding, error)
        self.retire_if_cuda_is_lost(finding, library_text(error))
        if is_out_of_memory(error):
            return as_out_of_memory(finding, calls, self.load.instance)
        return finding

    def retire_if_cuda_is_lost(self, finding: Finding, error_text: str) -> None:
        if not self._state.loading and (
            lost := as_lost_context(finding, error_text, self.load.instance)
        ):
            self.retire(lost)

    def explain_bug(self, error: BaseException) -> Finding:
        """Make a finding for an exception in the worker's own code."""
        message = f"clearspan's worker for model `{self.model}` failed with {summarize(error)}"
        return bug_finding(message, error, model=self.model, version=self.load.version)

    def report_bug(self, error: BaseException) -> None:
        with suppress(OSError):  # The gateway has gone, and this process is about to follow.
            self.report(self.explain_bug(error))

    def retire(self, finding: Finding) -> NoReturn:
        """Have this worker replaced. The requests that it has begun fail with `finding`."""
        self._link.send(Unfit(finding))
        while True:  # The gateway kills the process.
            sleep(60)

    def report(self, finding: Finding, calls: tuple[int, ...] = ()) -> None:
        """Send a finding about these calls, or about the instance, without ending any request."""
        self._link.send(Reported(calls, self.reword(finding)))

    def note(self, event: Event, calls: tuple[int, ...]) -> None:
        """Add an event to the traces of these calls. It leaves with the next frame that is sent."""
        self._link.post(Noted(calls, event))

    def note_load_stage(self, stage: str) -> None:
        """Say what the load is doing now, such as "loading weights", for its log and its trace."""
        self._link.send(Noted((), Event(monotonic_ns(), LOAD_STAGE, {"stage": stage})))

    def log(self, level: LogLevel, source: str, text: str) -> None:
        """Send a line of the log at once, since the last line before a crash matters most."""
        if os.getpid() != self._pid:  # A forked child must not write to the worker's socket.
            print(text, file=sys.__stdout__ if source == "stdout" else sys.__stderr__, flush=True)
            return
        batch = active_batch()
        calls = batch.ids if batch else ()
        self._link.send(Logged(calls, monotonic_ns(), level, source, clip(text, _MAX_LOG_CHARS)))
