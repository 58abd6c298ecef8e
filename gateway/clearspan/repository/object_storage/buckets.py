"""All of a process's repositories in object storage. With none, every method does nothing.

A remote model is known by its path in its cache's `models` folder, which exists only once the model
has been downloaded. `fetch` exchanges that path for the folder of an unchanging copy.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import compress
from pathlib import Path

from clearspan_engines.findings.catalogue.object_storage import MODEL_CACHE_UNUSABLE
from clearspan_engines.findings.finding import Fault, Finding

from ...tasks import Tasks
from .bucket import Bucket
from .cache import Cache
from .client import Client
from .download import EventLog
from .failures import CACHE_HINT, OutageError
from .urls import parse_url

_MOUNT_VARIABLES = {
    "s3": "TRITON_AWS_MOUNT_DIRECTORY",
    "gs": "TRITON_GCS_MOUNT_DIRECTORY",
    "as": "TRITON_AZURE_MOUNT_DIRECTORY",
}


class Buckets:
    """Lists and fetches the models of every repository URL, each through its `Bucket`.

    `report` is given a warning whenever a listing fails and the last one is used instead.
    """

    def __init__(
        self,
        urls: Iterable[str],
        cache_dir: Path | None,
        state_dir: Path,
        environment: Mapping[str, str],
        log: EventLog,
        report: Callable[[Finding], None],
    ) -> None:
        """Raises ValueError for a malformed URL."""
        self._buckets: dict[Path, Bucket] = {}
        for url in map(parse_url, urls):
            mounted = environment.get(_MOUNT_VARIABLES[url.scheme])
            cache = Cache(cache_dir or Path(mounted or state_dir / "model-cache"), url)
            self._buckets.setdefault(cache.models, Bucket(Client(url, environment), cache, log))
        self._report = report
        self._tasks = Tasks()

    async def open(self) -> None:
        """List each repository, and prepare its cache. Raises Fault."""
        for bucket in self._buckets.values():
            await bucket.open()
            try:
                bucket.cache.create()
            except OSError as error:
                folder = bucket.cache.directory
                message = f"the model cache {folder} cannot be written ({error.strerror})"
                raise Fault(MODEL_CACHE_UNUSABLE(message, CACHE_HINT)) from None
            for model in await asyncio.to_thread(bucket.cache.model_names):
                self._tasks.spawn(bucket.prune(model))

    async def drop_empty_folders(self) -> None:
        """Forget the folders that deleted models have left behind, before every model is loaded."""
        for bucket in self._buckets.values():
            await bucket.drop_empty_folders()

    def directories(self) -> list[Path]:
        """Return the path of each model in the last listings."""
        return [path / name for path, bucket in self._buckets.items() for name in bucket.names]

    def holds(self, directory: Path) -> bool:
        return directory.parent in self._buckets

    async def refresh(self, wait_secs: float | None = None) -> None:
        """List the repositories again. After `wait_secs`, that goes on in the background."""
        if listings := [self._tasks.spawn(self._refresh(each)) for each in self._buckets.values()]:
            await asyncio.wait(listings, timeout=wait_secs)

    async def require_listings(self) -> bool:
        """Wait for the listings that are under way. Raises Fault if a repository's has failed.

        Returns False if there is no repository to list.
        """
        for bucket in self._buckets.values():
            await bucket.wait_for_listing()
            if bucket.failure:
                raise Fault(bucket.failure)
        return bool(self._buckets)

    async def models_to_load(self, directories: Mapping[Path, bool]) -> list[str]:
        """Name the models that a poll should load: those that have changed since their last fetch.

        A directory that maps to True is named even if it is unchanged. No model is named from a
        repository whose last listing failed.
        """

        async def is_due(directory: Path) -> bool:
            bucket = self._buckets[directory.parent]
            if bucket.failure:
                return False
            try:
                return await bucket.has_changed(directory.name) or directories[directory]
            except Fault:
                # Unless the model is gone, its load fails in the same way and reports that.
                return directory.name in bucket.names

        answers = await asyncio.gather(*map(is_due, directories))
        return [directory.name for directory in compress(directories, answers)]

    async def fetch(self, directory: Path, listing_secs: float | None = None) -> Path:
        """Return a folder with the model's present files. A local one is returned as it is.

        Raises Fault, which is an OutageError if the store is to blame.
        """
        if (bucket := self._buckets.get(directory.parent)) is None:
            return directory
        try:
            return await bucket.fetch(directory.name, listing_secs)
        except Fault as fault:
            raise type(fault)(fault.finding.with_context(model=directory.name)) from None

    async def fetch_or_reuse(
        self, directory: Path, warn: Callable[[Finding], None], listing_secs: float | None = None
    ) -> Path:
        """Like `fetch`, but an outage gives the files of the last fetch, with a warning."""
        try:
            return await self.fetch(directory, listing_secs)
        except OutageError as outage:
            folder = await self._buckets[directory.parent].last_fetched(directory.name)
            if folder is None:
                raise
            warn(outage.finding.with_severity("warning"))
            return folder

    def release(self, model: str, in_use: Collection[Path]) -> None:
        """Let a model's copies be pruned, except for those in `in_use`."""
        for bucket in self._buckets.values():
            if bucket.release(model, in_use):
                self._tasks.spawn(bucket.prune(model))

    async def close(self) -> None:
        await self._tasks.cancel()
        for bucket in self._buckets.values():
            bucket.close()

    async def _refresh(self, bucket: Bucket) -> None:
        before = set(bucket.names)
        await bucket.refresh()
        if bucket.failure:
            self._report(bucket.failure.with_severity("warning"))
        for model in before.difference(bucket.names):
            self._tasks.spawn(bucket.prune(model))
