"""Loads one version of a local model: its workers, its final config and its scheduler.

All workers import the model at once, and the first may complete the config. The signature and the
scheduler are made from that final config. Then every worker is initialized and warmed up.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID, FILE_INVALID
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Limits, Load
from clearspan_engines.protocol.signature import Signature

from ...batching.controls import Controls
from ...batching.dynamic import DynamicBatcher
from ...batching.padding import PaddingBatcher
from ...batching.scheduler import Scheduler
from ...batching.sequences import SequenceBatcher
from ...models.local import LocalModel
from ...models.sequence_inputs import with_sequence_inputs
from ...parse_values import seconds
from ...tasks import reporting_exceptions
from ...tracing.records import Record
from ...workers.environment import Environments, Interpreter, UnusableEnvironmentError
from ...workers.load_report import reporting_load
from ...workers.services import WorkerServices
from ...workers.shared_process import ThreadGroup
from ...workers.worker import Worker
from .. import fingerprint
from ..changes import restarted
from ..checks.sharing import asks_to_share
from ..config.json_form import config_to_json
from ..model_source import ModelSource, raise_first_error, signature_of
from ..reader import complete
from .placement import Placement, plan_instances, usable_cores
from .warmup import warm_up

T = TypeVar("T")


class EngineLoader:
    """Starts a version's workers. It stays with the model, to replace those that die."""

    def __init__(self, services: WorkerServices, source: ModelSource, version: int) -> None:
        self._services = services
        self._source = source
        self._version = version
        if (sharing := asks_to_share(source)) is None:
            sharing = {"always": True, "never": False}.get(services.settings.share_weights)
        self._placements = plan_instances(source.config, source.engine, sharing, usable_cores())
        self._groups: defaultdict[tuple[str, int], ThreadGroup] = defaultdict(ThreadGroup)
        self._active_count = sum(not placement.passive for placement in self._placements)
        self._interpreter = Interpreter()

    async def load(self, environments: Environments, record: Record) -> LocalModel:
        """Return the model, ready to serve. If this raises Fault, no process is left behind."""
        may_complete = self._source.options.auto_complete
        workers = [
            self._new_worker(index, completes=may_complete and index == 0)
            for index in range(len(self._placements))
        ]
        try:
            with reporting_load(self._services.recorder.log, workers):
                self._interpreter = await self._find_interpreter(environments)
                model = await self._start(workers, record)
        except BaseException:
            await asyncio.gather(*(worker.stop(gently=False) for worker in workers))
            raise
        model.adopt(workers[: self._active_count], workers[self._active_count :], self._respawn)
        return model

    async def _start(self, workers: list[Worker], record: Record) -> LocalModel:
        configs = await _all_or_none(w.import_model(self._interpreter, record) for w in workers)
        if configs[0] is not None:
            self._source = complete(self._source, configs[0])
            raise_first_error(self._source.findings)
            for warning in self._source.findings:
                self._services.recorder.report(warning, record)
        digest = await asyncio.to_thread(fingerprint.digest, self._source, self._version)
        model = self._new_model(digest)
        await _all_or_none(self._initialize(worker, record) for worker in workers)
        return model

    async def _respawn(self, index: int, counts: bool) -> Worker:
        """Load a replacement for the worker at an index, in a trace of its own."""
        recorder, name = self._services.recorder, self._source.name
        record = recorder.begin("load", f"restart {name}", name)
        worker = self._new_worker(index, completes=False)
        try:
            while not await self._load_replacement(worker, record):
                worker = self._new_worker(index, completes=False)
        except BaseException as error:
            with reporting_exceptions():
                recorder.end(record, "", error.finding if isinstance(error, Fault) else None)
            await worker.stop(gently=False)
            raise
        with reporting_exceptions():
            recorder.end(record, "")
            if counts:
                recorder.keep_change(restarted(self._version, worker.load.instance, record))
        return worker

    async def _load_replacement(self, worker: Worker, record: Record) -> bool:
        """Load a worker, or return False if another instance ended their process. Raises Fault.

        The caller then tries again, because counting that as a failed restart would fail the queued
        requests for another instance's fault.
        """
        try:
            with reporting_load(self._services.recorder.log, [worker]):
                await worker.import_model(self._interpreter, record)
                await self._initialize(worker, record)
        except Fault:
            if worker.instance.is_bystander:
                return False
            raise
        return True

    def _new_worker(self, index: int, *, completes: bool) -> Worker:
        limits, placement = self._services.settings.worker_limits, self._placements[index]
        load = load_frame(self._source, self._version, limits, placement)
        load = replace(load, complete_config=completes)
        if placement.shared_by:
            return Worker(self._services, load, self._groups[placement.device].connect)
        return Worker(self._services, load)

    async def _initialize(self, worker: Worker, record: Record) -> None:
        source, signature = self._source, self._worker_signature
        await worker.initialize(config_to_json(source.config), signature)
        worker.load_stage = "warming up"
        await warm_up(worker.instance, self._services.recorder, source, signature, record)
        worker.load_stage = ""

    def _new_model(self, digest: str) -> LocalModel:
        config = self._source.config
        signature = self._worker_signature = signature_of(self._source, self._version)
        in_order = config.dynamic_batching.preserve_ordering
        scheduler = self._new_scheduler(signature)
        if config.HasField("sequence_batching"):
            signature = with_sequence_inputs(signature, config.sequence_batching)
        return LocalModel(
            signature,
            config,
            digest,
            self._services.recorder,
            scheduler,
            preserve_ordering=in_order or config.sequence_batching.oldest.preserve_ordering,
            abandon_secs=self._abandon_secs(),
        )

    def _new_scheduler(self, signature: Signature) -> Scheduler:
        config = self._source.config
        if config.HasField("dynamic_batching"):
            kind = PaddingBatcher if signature.pad_values else DynamicBatcher
            return kind(signature, config.dynamic_batching)
        if not config.HasField("sequence_batching"):
            return Scheduler()
        controls = sequence_controls(self._source, signature)
        # The model produces the state, which clients see only if it is also a declared output.
        outputs = controls.state_outputs | signature.outputs
        self._worker_signature = replace(signature, outputs=outputs)
        return SequenceBatcher(signature, config.sequence_batching, self._active_count, controls)

    def _abandon_secs(self) -> float:
        key = "CLEARSPAN_ABANDON_SECS"
        try:
            return seconds(self._parameter(key) or str(self._services.settings.abandon_secs))
        except ValueError as error:
            raise self._bad_parameter(key, error, "give it a number of seconds") from error

    async def _find_interpreter(self, environments: Environments) -> Interpreter:
        key = "EXECUTION_ENV_PATH"
        try:
            return await environments.interpreter(self._parameter(key), self._source.directory)
        except UnusableEnvironmentError as error:
            raise self._bad_parameter(key, error, error.hint) from error

    def _parameter(self, key: str) -> str:
        return self._source.parameters.get(key, "")

    def _bad_parameter(self, key: str, error: ValueError, hint: str) -> Fault:
        message = f"{key} of model `{self._source.name}` is `{self._parameter(key)}`, but {error}"
        return Fault(self._source.finding(CONFIG_INVALID, ("parameters", key), message, hint))


def load_frame(source: ModelSource, version: int, limits: Limits, placement: Placement) -> Load:
    """Make the first frame that a worker gets, which tells it what to load."""
    return Load(
        engine=source.engine,
        model=source.name,
        version=str(version),
        directory=str(source.directory),
        label=source.label,
        instance=placement.name,
        device_kind=placement.device_kind,
        device_id=placement.device_id,
        config=config_to_json(source.config),
        complete_config=source.options.auto_complete,
        limits=limits,
        shared_by=placement.shared_by,
        threads=placement.threads,
    )


def sequence_controls(source: ModelSource, signature: Signature) -> Controls:
    """Read a sequence model's controls and initial state. Raises Fault."""

    def read_initial_state(name: str) -> bytes:
        try:
            return Path(source.directory, "initial_state", name).read_bytes()
        except OSError as error:
            message = f"model `{source.name}` cannot read initial_state/{name}: {error.strerror}"
            hint = "put the file in `initial_state` beside config.pbtxt, and check its permissions"
            path = ("sequence_batching",)
            raise Fault(source.finding(FILE_INVALID, path, message, hint)) from error

    return Controls(signature, source.config.sequence_batching, read_initial_state)


async def _all_or_none(work: Iterable[Awaitable[T]]) -> list[T]:
    """Gather the results, but cancel the rest of the work at the first failure."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
