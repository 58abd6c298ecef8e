"""Starts a new interpreter on the workers' entry point, as a worker or as their template."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

import clearspan_engines

from ..settings import environment_without_secrets

_ENTRY_POINT = Path(clearspan_engines.__file__).parent / "worker" / "launch.py"


def launch(
    python: str, variables: Mapping[str, str], mode: str, output: int, descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Run `launch.py` in a session of its own, without the server's secrets. Raises OSError."""
    return subprocess.Popen(
        [python, _ENTRY_POINT, mode, msgspec.__path__[0], *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        env={**environment_without_secrets(), **variables},
        start_new_session=True,
    )
