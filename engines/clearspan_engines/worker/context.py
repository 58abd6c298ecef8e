"""What the parts of a worker share: its open calls, its ledger, and its way to report."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic_ns, sleep
from typing import Any, NoReturn

from ..findings.bugs import bug_finding
from ..findings.finding import Code, Finding, clip
from ..protocol.events import Event, LogLevel
from ..protocol.frames import Load, Logged, Noted, Reported, Unfit
from ..protocol.signature import Signature
from .backpressure import Backpressure
from .bls import BlsClient
from .calls import Batch, Call
from .device_faults import reconsider
from .instrument.failures import Failures
from .ledger import Ledger, active_batch, current_batch
from .link import Link
from .loop import LoopThread
from .output_checks import OutputChecker
from .places import Places, summarize
from .unencodable import substitutes

_MAX_LOG_CHARS = 64 << 10


class Desk:
    def __init__(self, link: Link, load: Load) -> None:
        self.link = link
        self.load = load
        self.model = load.model
        self.limits = load.limits
        self.places = Places(load.directory, load.label)
        self.ledger = Ledger(link, self.places)
        self.failures = Failures(self)
        self.loop = LoopThread(self.report_bug)
        self.pacing = Backpressure(self)
        self.bls = BlsClient(self)
        self.calls: dict[int, Call] = {}
        self.executing: Batch | None = None
        self.loading = True
        self.progress_ns = monotonic_ns()
        self.sent_ns = 0  # when a sender was last used
        # The watchdog runs these. SimpleQueue is safe to use even from a finalizer.
        self.chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.soon = self.chores.put
        link.substitutes = partial(substitutes, self)
        self._pid = os.getpid()
        self.adopt(Signature(load.model, load.version, {}, {}))

    def adopt(self, signature: Signature) -> None:
        self.signature = signature
        self.checker = OutputChecker(signature, self.limits, self.places)

    def finding(self, code: Code, message: str, hint: str, **context: Any) -> Finding:
        return code(message, hint, model=self.model, version=self.load.version, **context)

    def explain(
        self, code: Code, error: BaseException, lead: str, hint: str, **context: Any
    ) -> Finding:
        """A finding for an exception. `lead` is the message up to the exception."""
        message = f"{lead} {summarize(error)}"
        batch = current_batch.get()
        if batch and batch.clue and "NoneType" in message:
            message += f"; {batch.clue}"
            hint = "test for that case before using the value"
        finding = self.places.blame(self.finding(code, message, hint, **context), error)
        return reconsider(self, finding, error, batch.calls.copy() if batch else ())

    def explain_bug(self, error: BaseException) -> Finding:
        """A finding for an exception in the worker's own code."""
        message = f"clearspan's worker for model `{self.model}` failed with {summarize(error)}"
        return bug_finding(message, error, model=self.model, version=self.load.version)

    def report_bug(self, error: BaseException) -> None:
        with suppress(OSError):  # The gateway has gone, and this process is about to follow.
            self.report(self.explain_bug(error))

    def retire(self, finding: Finding) -> NoReturn:
        """Have this worker replaced. The requests that it has begun fail with `finding`."""
        self.link.send(Unfit(finding))
        while True:  # until the gateway kills it
            sleep(60)

    def report(self, finding: Finding, calls: tuple[int, ...] = ()) -> None:
        self.link.send(Reported(calls, finding))

    def note(self, event: Event, calls: tuple[int, ...]) -> None:
        """Add to the traces of these calls. It leaves with the next frame that is sent."""
        self.link.post(Noted(calls, event))

    def log(self, level: LogLevel, source: str, text: str) -> None:
        if os.getpid() != self._pid:  # a forked child must keep off the worker's socket
            print(text, file=sys.__stdout__ if source == "stdout" else sys.__stderr__, flush=True)
            return
        # Sent at once: the last line before a crash is the one that matters.
        batch = active_batch()
        calls = batch.ids if batch else ()
        self.link.send(Logged(calls, monotonic_ns(), level, source, clip(text, _MAX_LOG_CHARS)))
