"""Downloads whole repositories from object storage, for a command that reads their files."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import wording
from ..repository.object_storage.buckets import Buckets
from ..settings import Settings
from .output import remark


@contextmanager
def downloaded(urls: Sequence[str], cache_dir: Path | None) -> Iterator[list[Path]]:
    """Yield local repositories that hold the URLs' models. Raises ValueError or Fault.

    By default the cache is that of a server started here, which then has nothing to download.
    """
    state_dir = Path(os.environ.get("CLEARSPAN_STATE_DIR") or Settings().state_dir)
    buckets = Buckets(urls, cache_dir, state_dir, os.environ, _show_event, lambda finding: None)

    async def fetch_all() -> list[Path]:
        await buckets.open()
        await buckets.drop_empty_folders()
        return await asyncio.gather(*map(buckets.fetch, buckets.directories()))

    with asyncio.Runner() as runner:
        try:
            yield [folder.parent for folder in runner.run(fetch_all())]
        finally:
            runner.run(buckets.close())


def _show_event(event: str, /, **fields: Any) -> None:
    if event == "download_started":
        remark(f"Downloading {fields['url']} ({wording.size(fields['bytes'])})")
    elif event == "download_progress":
        received, total = map(wording.size, (fields["received_bytes"], fields["bytes"]))
        remark(f"Downloading {fields['url']} ({received} of {total})")
