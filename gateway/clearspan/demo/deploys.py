"""The demo's deploy, which copies a new version into a repository as a person would."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..server.gateway import Gateway

_SOURCE = Path(__file__).parent / "deployable"
_NEXT_VERSION = Path("ranker/2")


@contextmanager
def deployable_repository() -> Iterator[Path]:
    """Make a repository that lacks the next version. The installed package may be read-only."""
    with TemporaryDirectory(prefix="clearspan-demo-") as folder:
        repository = Path(folder, "models")
        for file in (*_SOURCE.glob("*/config.pbtxt"), *_SOURCE.glob("*/1/model.py")):
            _copy(file.relative_to(_SOURCE), repository)
        yield repository


async def deploy_next_version(gateway: Gateway) -> None:
    # The load API stays off, since it would let any process on this machine run code.
    _copy(_NEXT_VERSION / "model.py", gateway.settings.model_repository[-1])
    await gateway.repository.poll()


def _copy(name: Path, repository: Path) -> None:
    (repository / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_SOURCE / name, repository / name)
