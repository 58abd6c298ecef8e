"""The demo's deploy, which copies a new version into a repository as a person would."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from ..server.gateway import Gateway

_SOURCE = Path(__file__).parent / "deployable"
_NEXT_VERSION = Path("ranker/2")
# After an hour a deploy has left the console's default window, and the history soon keeps too few
# samples of so short a baseline to blame it. So a demo that is left running deploys again.
_REPEAT_SECS = 55 * 60
_ROLLED_BACK_SECS = 20


@contextmanager
def deployable_repository() -> Iterator[Path]:
    """Make a repository that lacks the next version. The installed package may be read-only."""
    with TemporaryDirectory(prefix="clearspan-demo-") as folder:
        repository = Path(folder, "models")
        for file in (*_SOURCE.glob("*/config.pbtxt"), *_SOURCE.glob("*/1/model.py")):
            _copy(file.relative_to(_SOURCE), repository)
        yield repository


class RankerDeploys:
    """Puts the slow version of the `ranker` model into service, and takes it out again.

    The load API stays off, since it would let any process on this machine run code.
    """

    def __init__(self, gateway: Gateway, healthy_secs: float) -> None:
        self._repository = gateway.repository
        self._folder = gateway.settings.repository_folders[-1]
        self._due_at = monotonic() + healthy_secs

    async def wait_until_due(self) -> None:
        await asyncio.sleep(self._due_at - monotonic())

    async def deploy(self) -> None:
        _copy(_NEXT_VERSION / "model.py", self._folder)
        await self._repository.poll()

    async def repeat(self) -> None:
        """Now and then, roll the deploy back for a moment and make it again, until cancelled."""
        while True:
            await asyncio.sleep(_REPEAT_SECS)
            shutil.rmtree(self._folder / _NEXT_VERSION, ignore_errors=True)
            await self._repository.poll()
            await asyncio.sleep(_ROLLED_BACK_SECS)
            await self.deploy()


def _copy(name: Path, repository: Path) -> None:
    (repository / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_SOURCE / name, repository / name)
