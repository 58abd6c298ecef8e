"""Loads the versions of a local or remote model, and keeps those that are unchanged."""

import asyncio
from collections.abc import Callable

from clearspan_engines.findings.finding import Fault

from ...models.model import Model
from ...tasks import Tasks
from ...tracing.records import Record
from ...workers.environment import Environments
from ...workers.services import WorkerServices
from ...workers.template import Template
from ..fingerprint import Stamp, stamp
from ..model_source import ModelSource
from ..registry import ModelEntry
from .engines import EngineLoader
from .remotes import load_remote


class VersionLoader:
    """Loads versions, with the retries and the limit on concurrent loads that the flags set."""

    def __init__(self, services: WorkerServices) -> None:
        self._services = services
        may_fork = services.settings.worker_start_method == "fork"
        self._template = Template(services.recorder.log) if may_fork else None
        self._environments = Environments(self._template)
        self._slots = asyncio.Semaphore(services.settings.model_load_thread_count)
        self._repayments = Tasks()

    async def load(
        self, entry: ModelEntry, source: ModelSource, record: Record, *, may_keep: bool
    ) -> list[Model]:
        """Return a model for each version that `source` serves.

        With `may_keep`, a running version whose files are unchanged is returned as it is. If this
        raises Fault, no new version is left running.
        """
        models: list[Model] = []
        stamps: dict[int | None, Stamp] = {}
        try:
            for version in source.versions:
                stamps[version] = await asyncio.to_thread(stamp, source.directory, version)
                old = entry.models.get(str(version))
                if old and may_keep and stamps[version] == entry.stamps.get(version):
                    models.append(old)
                else:
                    models.append(await self._load_version(source, version, record))
        except BaseException:
            await asyncio.gather(*(m.close() for m in models if m not in entry.versions()))
            raise
        entry.stamps |= stamps
        return models

    def lend_slot(self) -> Callable[[], object]:
        """Let one more model load at once, until the function that this returns is called."""
        self._slots.release()
        return lambda: self._repayments.spawn(self._slots.acquire())

    async def close(self) -> None:
        await self._repayments.cancel()
        if self._template is not None:
            await self._template.close()
        self._environments.close()

    async def _load_version(self, source: ModelSource, version: int, record: Record) -> Model:
        services = self._services
        if source.engine == "remote":
            return await load_remote(source, version, services.recorder, record)
        retries = services.settings.model_load_retry_count
        while True:
            try:
                async with self._slots:
                    loader = EngineLoader(services, source, version)
                    return await loader.load(self._environments, record)
            except Fault:
                retries -= 1
                if retries < 0:
                    raise
