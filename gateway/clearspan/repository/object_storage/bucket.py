"""One repository in object storage: which models it has, and a local copy of each on request."""

import asyncio
import errno
from collections.abc import Collection
from contextlib import suppress
from itertools import compress
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from clearspan_engines.findings.finding import Fault, Finding

from ...text import printable
from .. import layout
from .cache import Cache, Copy
from .client import Client, ObjectChangedError
from .contents import Contents, split_listing
from .download import PARALLEL_RANGES, Download, EventLog
from .failures import OutageError, cache_failed, unavailable, unusable_key

# A model that is being uploaded is downloaded again this many times at most, after a pause.
_ATTEMPTS = 4
_SETTLE_SECS = 0.5
_PARALLEL_LISTINGS = 16


class Bucket:
    """Lists one repository's models, and downloads them into its cache.

    `names` has the models of the last listing that worked, so an outage removes none. `failure`
    says why the last listing did not work, if it did not.

    Stores with real folders, such as SeaweedFS, go on listing one whose objects have been deleted.
    A name that proves to be such a folder is left out until it has objects again.
    """

    def __init__(self, client: Client, cache: Cache, log: EventLog) -> None:
        self.url = client.url
        self.cache = cache
        self.names: list[str] = []
        self.failure: Finding | None = None
        self._client = client
        self._log = log
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._listing_slots = asyncio.Semaphore(_PARALLEL_LISTINGS)
        self._download_slots = asyncio.Semaphore(PARALLEL_RANGES)
        self._fetched: dict[str, Contents] = {}
        self._empty_folders: set[str] = set()
        self._pins: dict[str, dict[Path, BinaryIO]] = {}

    async def open(self) -> None:
        """List the models for the first time. Raises Fault if the URL is not a repository's."""
        folders, objects = await self._client.list_folder("")
        # A folder marker, or a bucket's root, is an empty repository. Anything else is a mistake.
        if self.url.prefix and not (folders or objects):
            hint = "check the URL; a repository holds a folder for each model"
            server = f" on the server at {self.url.endpoint}" if self.url.endpoint else ""
            cause = f"there is no object under that prefix{server}"
            raise Fault(unavailable(self.url, "", cause, hint))
        if await self._is_one_model(folders, objects):
            parent = self.url.typed.partition("?")[0].rstrip("/").rpartition("/")[0]
            hint = f"give {parent}" if self.url.prefix else "move its objects into a folder"
            raise Fault(
                unavailable(self.url, "", "it is one model's folder, not a repository", hint)
            )
        self.names = list(filter(layout.is_model_name, folders))
        if not self.names:
            hint = "a repository holds a folder for each model"
            self._log("repository_empty", url=str(self.url), hint=hint)

    async def drop_empty_folders(self) -> None:
        """Leave out the names with no objects, which takes a listing of each."""
        self._leave_out(await self._empty_among(self.names))

    async def refresh(self) -> None:
        """List the models again. Callers that wait for the same listing share the next one."""
        asked_at = monotonic()
        async with self._listing:
            if self._listed_at > asked_at:
                return
            self._listed_at = monotonic()
            try:
                folders, _ = await self._client.list_folder("")
                for model in set(self.names).difference(folders):
                    await self._confirm_deleted(model)
            except Fault as fault:
                self.failure = fault.finding
                return
            still_empty = await self._empty_among(self._empty_folders.intersection(folders))
            if self.failure:
                self._log("repository_recovered", url=str(self.url))
            self.names, self.failure = list(filter(layout.is_model_name, folders)), None
            self._empty_folders.clear()
            self._leave_out(still_empty)

    async def wait_for_listing(self) -> None:
        async with self._listing:
            pass

    async def has_changed(self, model: str) -> bool:
        """Say whether a model differs from its last fetch. Raises Fault."""
        return await self._contents(model) != self._fetched.get(model)

    async def fetch(self, model: str, listing_secs: float | None = None) -> Path:
        """Return a folder with the model as it is now, pinned until `release`. Raises Fault.

        If the cache still has its last fetch, a listing that takes `listing_secs` is an outage.
        """
        if listing_secs is not None and not await self.last_fetched(model):
            listing_secs = None
        try:
            async with asyncio.timeout(listing_secs):
                contents = await self._contents(model)
        except TimeoutError:
            cause = f"the store did not list it within {listing_secs:g} s"
            hint = "check the server and the network"
            raise OutageError(unavailable(self.url, model, cause, hint)) from None
        try:
            async with self.cache.locked(model):
                copy = await asyncio.to_thread(self.cache.whole_copy, model, contents)
                copy = copy or await self._download(model, contents)
                self._pin(model, copy)
                await asyncio.to_thread(self.cache.make_latest, model, copy)
        except OSError as error:
            raise cache_failed(self.url, model, error) from None
        self._fetched[model] = copy.contents
        return copy.folder

    async def last_fetched(self, model: str) -> Path | None:
        """Return and pin the folder that `fetch` last gave, if the cache still has it."""
        if (contents := self._fetched.get(model)) is not None:
            with suppress(OSError):
                async with self.cache.locked(model):
                    if copy := await asyncio.to_thread(self.cache.whole_copy, model, contents):
                        self._pin(model, copy)
                        return copy.folder
        return None

    def release(self, model: str, in_use: Collection[Path]) -> bool:
        """Unpin a model's other copies. Returns False if it had none pinned at all."""
        pins = self._pins.get(model, {})
        had_pins = bool(pins)
        for folder in pins.keys() - in_use:
            pins.pop(folder).close()
        return had_pins

    async def prune(self, model: str) -> None:
        """Remove the copies that nobody needs. What cannot be removed now is left for later."""
        with suppress(OSError):
            async with self.cache.locked(model):
                remove = self.cache.prune if model in self.names else self.cache.forget
                await asyncio.to_thread(remove, model)

    def close(self) -> None:
        for model in self._pins:
            self.release(model, ())

    def _pin(self, model: str, copy: Copy) -> None:
        pins = self._pins.setdefault(model, {})
        if earlier := pins.get(copy.folder):
            earlier.close()
        pins[copy.folder] = copy.pin()

    async def _is_one_model(self, folders: list[str], objects: list[str]) -> bool:
        versions = [name for name in folders if name.isdecimal()]
        if "config.pbtxt" in objects and len(versions) == len(folders):
            return True
        if not versions:
            return False
        inside = await self._client.list_folder(versions[-1])
        return any(name.startswith("model.") for names in inside for name in names)

    def _leave_out(self, empty_folders: set[str]) -> None:
        self._empty_folders |= empty_folders
        self.names = [name for name in self.names if name not in empty_folders]

    async def _empty_among(self, models: Collection[str]) -> set[str]:
        async def is_empty(model: str) -> bool:
            with suppress(Fault):  # The model's load fails in the same way, and reports that.
                async with self._listing_slots:
                    return not await self._client.list_objects(model)
            return False

        return set(compress(models, await asyncio.gather(*map(is_empty, models))))

    async def _confirm_deleted(self, model: str) -> None:
        """Raise OutageError if a listing lacks a fetched model whose files can still be read.

        A listing can be wrong. For example, a proxy's maintenance page reads as an empty one.
        """
        files = (path for path, revision in self._fetched.get(model, {}).items() if revision.size)
        if (path := next(files, None)) is None:
            return
        try:
            is_there = await self._client.has_object(f"{model}/{path}")
        except OutageError:
            raise
        except Fault:
            return  # Under some policies, S3 answers 403 and not 404 for a missing key.
        if is_there:
            cause = f"its listing lacks the model `{printable(model)}`, which is still there"
            hint = "check the server, and any proxy in front of it"
            raise OutageError(unavailable(self.url, "", cause, hint))

    async def _contents(self, model: str) -> Contents:
        async with self._listing_slots:
            objects = await self._client.list_objects(model)
            if not objects:
                await self._confirm_deleted(model)
                self._leave_out({model})
                hint = "upload the model again"
                raise Fault(unavailable(self.url, model, "its objects have been deleted", hint))
            contents, also_folders = await asyncio.to_thread(
                split_listing, self.url, model, objects
            )
            for path in (f"{model}/{path}" for path in also_folders):
                # Some consoles put data in a folder's marker, which has no object by this name.
                if await self._client.has_object(path):
                    raise unusable_key(self.url, self.url.key(path), "is also a folder")
        return contents

    async def _download(self, model: str, contents: Contents) -> Copy:
        """Make a copy of one state of the model: its listing is the same before and after."""
        for _ in range(_ATTEMPTS):
            unreadable = ""
            try:
                copy = await asyncio.to_thread(self.cache.begin_copy, model, contents)
                await Download(self._client, model, copy, self._download_slots, self._log).run()
            except ObjectChangedError as error:
                unreadable = str(error)
            except OSError as error:
                # After other failures, the finished files are kept for the next attempt.
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    await asyncio.to_thread(self.cache.prune, model, unfinished_too=True)
                raise
            if await self._contents(model) == contents:
                if not unreadable:
                    return copy
                cause = "the listing shows an object that a request for it does not find"
                raise Fault(unavailable(self.url, unreadable, cause, "upload it again"))
            await asyncio.sleep(_SETTLE_SECS)
            contents = await self._contents(model)
        cause = "its objects kept changing during the download"
        raise Fault(unavailable(self.url, model, cause, "load it once the upload has finished"))
