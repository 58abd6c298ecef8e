"""The gateway's core in memory: real models, schedulers and pools, on fake processes and time.

    def test_a_model_answers(gateway):
        (worker,) = gateway.load("m")
        caller = gateway.send("m", 4)
        worker.finish()
        assert caller.results == [40]

The `gateway` fixture is in unit/conftest.py. It fails a test in which the gateway reported a bug.
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from clearspan.calls import cancellation
from clearspan.core import LocalCore, Submit
from clearspan.metrics.custom import CustomMetrics
from clearspan.repository import fingerprint
from clearspan.repository.config.defaults import fill_backend, fill_defaults
from clearspan.repository.config.pbtxt.parser import parse
from clearspan.repository.gpus import Gpus
from clearspan.repository.loading import engines, ensembles
from clearspan.repository.model_source import ConfigText, ModelSource, ReadOptions
from clearspan.repository.registry import ModelEntry, Registry
from clearspan.settings import Settings
from clearspan.tracing.recorder import Meter, Recorder
from clearspan.workers import hang_watch
from clearspan.workers.activity import Activity
from clearspan.workers.environment import Interpreter
from clearspan.workers.services import WorkerServices
from clearspan.workers.worker import Worker
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Options

from .fake_process import FakeProcess, numbers, tensors
from .repository import NUMBERS
from .scripted_model import ScriptedModel, signature

_CLOCK_READERS = tuple(
    f"clearspan.{name}" for name in ("calls", "models", "workers", "tracing.recorder")
)


class FakeAccount:
    """A request's share of the byte budget. A test decides when it holds work back."""

    def __init__(self, *, is_blocked=False, slot_refusal=None):
        self.is_blocked = is_blocked
        self.slot_waits = 0
        self.expected_bytes = 0
        self._slot_refusal = slot_refusal
        self._resumes = []

    def unblock(self):
        self.is_blocked = False
        while self._resumes:
            self._resumes.pop()()

    def must_wait(self, resume):
        if self.is_blocked:
            self._resumes.append(resume)
        return self.is_blocked

    def begin_slot_wait(self):
        if self._slot_refusal:
            raise Fault(self._slot_refusal)
        self.slot_waits += 1

    def end_slot_wait(self):
        self.slot_waits -= 1

    def expect_answer(self, tensor_bytes):
        self.expected_bytes += tensor_bytes


class Caller:
    """A front end's side of one request."""

    def __init__(self, gateway, record):
        self.record = record
        self.responses = []
        self.on_response = None
        self._gateway = gateway

    def respond(self, response):
        assert not self.is_done, "a response followed the final one"
        self.responses.append(response)
        if self.on_response:
            self.on_response(response)

    @property
    def is_done(self):
        return bool(self.responses) and self.responses[-1].final

    @property
    def error(self):
        return self.responses[-1].error if self.responses else None

    @property
    def rows(self):
        """The numbers in each response, apart from errors and a bare end."""
        return [numbers(r.outputs) for r in self.responses if r.outputs is not None]

    @property
    def results(self):
        """For each response but a bare end, the value of OUT or the error's code."""
        said = [r for r in self.responses if r.error or r.outputs]
        return [r.error.code if r.error else numbers(r.outputs)["OUT"] for r in said]

    @property
    def step(self):
        return self.record.steps[0]

    def cancel(self):
        self._gateway.core.cancel(self.record.span_id, cancellation(self.record.model))
        self._gateway.loop.run_ready()

    def pause(self, paused=True):
        self._gateway.core.pause(self.record.span_id, paused)
        self._gateway.loop.run_ready()

    def end(self):
        self._gateway.core.end(self.record, "", self.error)


class _FindingList(Meter):
    def __init__(self, findings):
        self._findings = findings

    def found(self, finding, record):
        self._findings.append(finding)


class MemoryGateway:
    """Loads models from their configs' text, and sends requests to them through `Core`."""

    def __init__(self, loop, monkeypatch):
        self.loop = loop
        self.settings = Settings()
        self.findings, self.stored, self.logged = [], [], []
        # These are by model: its processes in the order of their start, and why new ones fail.
        self.processes = defaultdict(list)
        self.load_errors = {}
        log = SimpleNamespace(write=lambda _, event, **fields: self.logged.append((event, fields)))
        self.recorder = Recorder(log, self.stored.append)
        self.recorder.meter = _FindingList(self.findings)
        self.registry = Registry([])
        self.core = LocalCore(self.registry, self.recorder)
        for name, module in list(sys.modules.items()):
            if name.startswith(_CLOCK_READERS) and hasattr(module, "monotonic_ns"):
                monkeypatch.setattr(module, "monotonic_ns", lambda: loop.now_ns)
        monkeypatch.setattr(engines, "Worker", self._new_worker)
        monkeypatch.setattr(fingerprint, "digest", lambda *_: "digest")
        monkeypatch.setattr(hang_watch, "read_activity", lambda _: Activity())

    def load(self, name, config="", *, instances=1, io=NUMBERS):
        """Load a local model, and return its instances' processes."""

        async def interpreter(*_):
            return Interpreter()

        source = _source(name, f"{io} {config} instance_group {{ count: {instances} }}")
        find = self.registry.find
        services = WorkerServices(self.settings, self.recorder, CustomMetrics(), find, None)
        loading = engines.EngineLoader(services, source, 1).load(
            SimpleNamespace(interpreter=interpreter), self.recorder.begin("load", "load", name)
        )
        self._serve(self.loop.run_until_complete(loading))
        return self.processes[name][-instances:]

    def script(self, name, *names, on_start=None, **options):
        """Add a `ScriptedModel`. The other arguments are those of `signature`."""
        model = ScriptedModel(signature(name, *names, **options), self.recorder, on_start)
        return self._serve(model)

    def assemble(self, ensemble):
        """Add what `harness.ensemble` describes. Its steps must be there already."""
        source = _source(ensemble.name, ensemble.config)
        steps = ensembles.find_steps(source, self.registry)
        record = self.recorder.begin("load", "load", ensemble.name)
        (model,) = ensembles.assemble(source, steps, self.registry, self.recorder, record)
        return self._serve(model)

    def model(self, name):
        return self.registry.find(name, "")

    def unload(self, name):
        model = self.model(name)
        self.registry.entries[name].serve([])
        self.loop.run_until_complete(model.close())

    def submit(
        self, model, inputs, *, outputs=(), streaming=True, account=None, deadline_ns=0, **options
    ):
        """Submit a request without running the loop. `inputs` are tensors, or the value of IN."""
        described = self.core.describe(model, "")
        if not isinstance(inputs, list):
            inputs = tensors((1, 1) if described.max_batch_size else (1,), IN=inputs)
        caller = Caller(self, self.core.begin("grpc_stream", "/infer", model))
        target = (caller.record, model, described.version)
        request = Submit(*target, inputs, outputs, Options(**options), streaming, deadline_ns)
        self.core.submit(request, caller, account or FakeAccount())
        return caller

    def send(self, model, inputs, **options):
        """Submit a request, and let the gateway do all that it can for it."""
        caller = self.submit(model, inputs, **options)
        self.loop.run_ready()
        return caller

    def codes(self):
        return [finding.code for finding in self.findings]

    def take_bugs(self):
        """Return the text of each bug that was reported, which then does not fail the test."""
        bugs = [repr(error) for error in self.loop.reported]
        bugs += [f.traceback or f.message for f in self.findings if f.code == "internal_error"]
        self.loop.reported.clear()
        self.findings[:] = [f for f in self.findings if f.code != "internal_error"]
        return bugs

    def close(self):
        for model in list(self.registry.models()):
            self.unload(model.name)

    def _serve(self, model):
        self.registry.entries.setdefault(model.name, ModelEntry(model.name)).serve([model])
        return model

    def _new_worker(self, services, load):
        new_process = partial(FakeProcess, load_error=self.load_errors.get(load.model))
        worker = Worker(services, load, new_process=new_process)
        self.processes[load.model].append(worker.process)
        return worker


def _source(name, config_text):
    parsed, label = parse(config_text), f"models/{name}"
    assert not parsed.faults
    engine = fill_backend(parsed.config, ["model.py"])
    fill_defaults(parsed.config, name, Gpus(0, ""))
    text = ConfigText(f"{label}/config.pbtxt", config_text.split("\n"), parsed.lines)
    directory = Path("/nonexistent", label)
    return ModelSource(name, directory, label, parsed.config, text, ReadOptions(), [1], engine)
