"""The requests to one repository in object storage. Every use of obstore is here."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from clearspan_engines.findings.finding import Fault

from .contents import Revision
from .credentials import CredentialError, Credentials, find_credentials
from .failures import request_failed, unavailable
from .urls import BucketUrl

if TYPE_CHECKING:
    from obstore.store import AzureStore, GCSStore, S3Store

    Store = S3Store | GCSStore | AzureStore

# obstore would retry for three minutes, which is too long to wait for the news of an outage.
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=10)}
# A slow link may take long over a request, so it is silence that ends one. Plain HTTP is used only
# if an endpoint asks for it.
_CONNECTIONS = {"timeout": "1h", "read_timeout": "15s", "allow_http": True}
_CREDENTIALS_HINT = "docs/object-storage.md says where credentials are looked for"


class ObjectChangedError(Exception):
    """An object was replaced or deleted after it was listed. The argument is its path."""


class Client:
    """Lists and reads one repository's objects.

    Paths are relative to the repository. Each method raises Fault if its request fails.
    """

    def __init__(self, url: BucketUrl, environment: Mapping[str, str]) -> None:
        self.url = url
        self._environment = environment
        self._connection: tuple[Credentials, Store] | None = None
        self._connecting = asyncio.Lock()

    async def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        """Name the folders and the objects in a folder. Its own marker has the empty name."""
        key = self.url.key(path)
        async with self._request(path, may_reconnect=True) as store:
            listing = await store.list_with_delimiter_async(key or None)  # This reads every page.
        folders = [each[len(key) :].lstrip("/") for each in listing["common_prefixes"]]
        return folders, [each["path"][len(key) :].lstrip("/") for each in listing["objects"]]

    async def list_objects(self, path: str) -> list[tuple[str, Revision]]:
        """Return the key and revision of every object below a folder."""
        async with self._request(path, may_reconnect=True) as store:
            return [
                (
                    each["path"],
                    Revision(
                        each["size"], int(each["last_modified"].timestamp()), each["e_tag"] or ""
                    ),
                )
                async for page in store.list(self.url.key(path), chunk_size=1000)
                for each in page
            ]

    async def has_object(self, path: str) -> bool:
        async with self._request(path) as store:
            try:
                await store.head_async(self.url.key(path))
            except FileNotFoundError:
                return False
        return True

    async def read(self, path: str, revision: Revision, start: int, end: int) -> memoryview:
        """Read a range of an object. Raises ObjectChangedError if that revision is gone."""
        from obstore.exceptions import PreconditionError

        options: Any = {"range": (start, end)} | (
            {"if_match": revision.etag} if revision.etag else {}
        )
        async with self._request(path) as store:
            try:
                reply = await store.get_async(self.url.key(path), options=options)
            except (FileNotFoundError, PreconditionError):
                raise ObjectChangedError(path) from None
            data = memoryview(await reply.bytes_async())
        if len(data) != end - start:
            raise ObjectChangedError(path)
        return data

    @asynccontextmanager
    async def _request(self, path: str, *, may_reconnect: bool = False) -> AsyncIterator["Store"]:
        """Yield the store for one request, and turn obstore's errors into a Fault.

        With `may_reconnect`, the credentials are read again, so that new ones take effect.
        """
        async with self._connecting:
            if may_reconnect or self._connection is None:
                self._connection = await asyncio.to_thread(self._connect, path)
            credentials, store = self._connection
        from obstore.exceptions import BaseError

        try:
            yield store
        except (BaseError, OSError, ValueError) as error:
            self._connection = None  # A key file may have been replaced under the same name.
            raise request_failed(self.url, path, str(error), credentials.origin) from None

    def _connect(self, path: str) -> tuple[Credentials, "Store"]:
        from obstore.exceptions import BaseError

        try:
            credentials = find_credentials(self.url, self._environment)
        except CredentialError as error:
            raise Fault(unavailable(self.url, path, str(error), _CREDENTIALS_HINT)) from None
        if (connection := self._connection) and connection[0] == credentials:
            return connection
        try:
            return credentials, open_store(self.url, credentials)
        except (BaseError, OSError, ValueError):
            cause, hint = "its credentials or settings are malformed", f"check {credentials.origin}"
            raise Fault(unavailable(self.url, path, cause, hint)) from None


def open_store(url: BucketUrl, credentials: Credentials) -> "Store":
    """Make obstore's client, which sends nothing yet."""
    from obstore.store import AzureStore, GCSStore, S3Store

    options: dict[str, Any] = {"client_options": _CONNECTIONS, "retry_config": _RETRIES}
    options |= credentials.options
    if url.scheme == "gs":
        return GCSStore(url.bucket, **options)
    if url.scheme == "as":
        return AzureStore(url.bucket, **options)
    if url.endpoint:
        # An environment variable would override the option `endpoint`, but not this one.
        options["aws_endpoint_url_s3"] = url.endpoint
    if "access_key_id" in options:
        # As options, the keys would be sent with any session token that is in the environment.
        names = ("access_key_id", "secret_access_key", "token", "expires_at")
        keys = {name: options.pop(name, None) for name in names}
        options["credential_provider"] = lambda: keys
    return S3Store(url.bucket, **options)
