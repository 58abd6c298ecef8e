"""Puts the parts of a worker together. Each part gets only the parts that it uses."""

from functools import partial

from ..protocol.frames import Load
from .backpressure import Backpressure
from .bls import BlsClient
from .executor import Executor
from .instrument.failures import FailureTracker
from .ledger import Ledger
from .link import Link
from .loop import LoopThread
from .output_checks import OutputChecker
from .reporter import Reporter
from .responder import Responder
from .sampling.clocks import Clocks
from .sampling.sampler import Sampler
from .shared_objects import SharedObjects
from .stacks import StackInspector
from .state import WorkerState
from .unencodable import substitutes
from .value_watcher import ValueWatcher


class WorkerContext:
    """The parts of one worker. An engine is given this, and keeps the parts that it needs."""

    def __init__(
        self,
        link: Link,
        load: Load,
        clocks: Clocks | None = None,
        shared: SharedObjects | None = None,
    ) -> None:
        self.link = link
        self.state = state = WorkerState(load.model, load.version, shared)
        state.loan_flags = link.memory.loan_flags
        self.reporter = reporter = Reporter(link, load, state)
        self.ledger = ledger = Ledger(link, reporter.places)
        self.loop = loop = LoopThread(reporter.report_bug)
        self.stacks = StackInspector(state, reporter, ledger, loop)
        self.sampler = sampler = Sampler(link, state, reporter, ledger, clocks or Clocks())
        self.values = ValueWatcher(link, state, reporter)
        checker = OutputChecker(state, reporter, self.values)
        backpressure = Backpressure(state, reporter, ledger)
        self.responder = responder = Responder(
            link, state, reporter, ledger, checker, backpressure, sampler
        )
        self.failures = FailureTracker(state, reporter, ledger, responder)
        self.bls = BlsClient(link, state, reporter, ledger, checker, loop)
        self.executor = Executor(
            link, state, reporter, ledger, responder, backpressure, loop, sampler
        )
        link.substitutes = partial(substitutes, link, state, reporter, responder, self.bls)
